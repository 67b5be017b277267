"""Evaluates a policy on full episodes in a gymnasium environment. Both training runs and `evals` use this."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch

from solorl.envs.infos import InfoLog, Totals, parse_key, snapshot
from solorl.envs.make import CUT_OFF, SUCCESSORS, EnvConfig
from solorl.envs.wrappers import own_time_limit
from solorl.errors import NonFiniteError, UserError, in_callers_words, note, rounded
from solorl.integrations import integration
from solorl.records import by_path, map_fields
from solorl.schema import Reader, schema_of
from solorl.seeding import ForkedRng, Stream, derive_seed, generators_kept, seed_globals
from solorl.spaces import Spaces, as_value_of
from solorl.threads import torch_threads

FORMAT_VERSION = 1
ORIGIN = "solorl_origin"
BASELINES = {"random": "random play", "zero": "the zero action"}


def with_origin(policy: Any, origin: dict[str, Any], is_own: bool) -> Any:
    """Attach the run's environment and spaces to the policy. `is_own` means that this process trained it."""
    facts = {name: value for name, value in origin.items() if name not in ("policy", "fingerprint")}
    vars(policy)[ORIGIN] = facts | {"is_own": is_own}
    return policy


def samples(policy: Any, stochastic: bool | None = None) -> bool:
    """Whether to sample actions. By default, only a model that was chosen that way, under a cost limit, does."""
    return getattr(policy, ORIGIN, {}).get("stochastic", False) if stochastic is None else stochastic


class Player:
    """Plays one episode of `env` with a CPU policy. Call it with each observation and info to get the next action."""

    def __init__(
        self, policy: Any, env: gym.Env, stochastic: bool | None = None, epsilon: float = 0.0, action_mask: bool = True
    ) -> None:
        origin = getattr(policy, ORIGIN, None)
        reading = (origin["env"]["obs_form"], origin["env"].get("read_as", ())) if origin else ()
        self._schema = schema_of(env, *reading)
        self._read = Reader(self._schema, None if action_mask else "ignored", env)
        if origin and self._schema.spaces != (trained := Spaces.from_stored(origin["spaces"])):
            raise UserError(
                f"The policy needs {trained}, but this environment has {self._schema.spaces}. "
                "The order of keys matters. Build it with evals.make_env to apply the run's wrappers and bounds."
            )
        self._policy = policy
        # A policy with a simulation budget searches from the game's true position.
        self._game: Any = env.unwrapped if getattr(policy, "simulations", 0) else None
        self._stochastic, self._epsilon, self._state = samples(policy, stochastic), epsilon, None
        self.latest = np.zeros(0)  # the last action, before conversion to the environment's form

    @torch.no_grad()
    def __call__(self, obs: Any, info: dict[str, Any]) -> Any:
        fields = self._read(obs, info)
        if any(x.dtype.kind == "f" and not np.isfinite(x).all() for x in by_path({"obs": fields["obs"]}).values()):
            raise NonFiniteError(f"In evaluation, the environment returned the observation {obs}.")
        rows = map_fields(lambda field: torch.from_numpy(field[None]), fields)
        if self._game and self._epsilon < 1:
            action = self._policy.plan(self._game.position(self._read), stochastic=self._stochastic)
        else:
            action, self._state = self._policy.act(
                rows["obs"], self._state, rows.get("mask"), stochastic=self._stochastic
            )
        if self._epsilon and torch.rand(()) < self._epsilon:
            choices = list(self._schema.spaces.action_choices)
            chances = rows.get("mask", torch.ones(1, sum(choices))).float()
            action = torch.cat([part.multinomial(1) for part in chances.split(choices, 1)], 1)
        self.latest = action.numpy()
        return self._schema.decode(self.latest)[0]


class FunctionPlayer:
    """Like `Player`, for a plain function from an observation to an action."""

    latest = np.zeros(1)

    def __init__(self, function: Callable[[Any], Any], env: gym.Env) -> None:
        self._function, self._space = function, env.action_space

    def __call__(self, obs: Any, info: dict[str, Any]) -> Any:
        action = self._function(obs)
        try:
            if not isinstance(action, tuple) or isinstance(self._space, gym.spaces.Tuple):
                return as_value_of(self._space, action)
        except (LookupError, TypeError, ValueError):
            pass
        raise UserError(f"The function returned {action!r}, and not just an action in {self._space}.")


class Outcome(NamedTuple):
    """The result of one episode."""

    total: float
    length: int
    terminated: bool
    was_cut_off: bool
    last_reward: float
    largest_action: np.ndarray
    """The largest magnitude of each action dimension."""
    last_infos: Any
    agent_returns: dict[str, float]


@dataclass(frozen=True)
class Evaluation:
    """The results of an evaluation, in raw returns.

    `std` is the sample standard deviation, and `ci95` is the 95% Student's t interval for the mean. Both are None for a
    single episode.
    """

    algorithm: str
    env_id: str
    returns: list[float]
    lengths: list[int]
    mean: float
    std: float | None
    ci95: list[float] | None
    infos: dict[str, list[float | None]] = field(default_factory=dict)
    """For each --log-info key, its value in each episode."""
    agents: dict[str, list[float | None]] = field(default_factory=dict)
    """With several agents, each agent's return in each episode, or None where it did not take part."""
    cut_off_at: int = 0
    """The length at which episodes were cut off because the environment has no time limit, or 0 if none was."""
    normalized_score: float | None = None
    """The mean return, scaled so that the dataset's reference returns are 0 and 100."""
    terminated: float | None = None
    """The fraction of episodes that terminated. The others were truncated."""
    excess_cost: float | None = None
    """With --cost-limit, the amount by which the mean cost exceeds the limit, or 0 if it is within it."""
    stochastic: bool = False
    """With --cost-limit, whether the run sampled actions, because the deterministic policy did worse."""
    baselines: dict[str, float] | None = field(default=None, compare=False)
    """Final evaluation only: the mean returns of "random" actions and of the "zero" action, if they were played."""
    warnings: list[str] | None = field(default=None, compare=False)
    """Final evaluation only: a sentence for each sign of a problem in the run. Empty for a healthy run."""

    @classmethod
    def of(cls, algorithm: str, env_id: str, returns: list[float], lengths: list[int]) -> Self:
        mean, count = float(np.mean(returns)), len(returns)
        if count == 1:
            return cls(algorithm, env_id, returns, lengths, mean, None, None)
        std = float(np.std(returns, ddof=1))
        margin = _student_quantile(count - 1) * std / count**0.5
        return cls(algorithm, env_id, returns, lengths, mean, std, [mean - margin, mean + margin])

    def info_means(self) -> dict[str, float]:
        """The mean of each --log-info key, over the episodes that had a value for it."""
        return _means(self.infos)

    def agent_means(self) -> dict[str, float]:
        return _means(self.agents)

    @property
    def cancels_out(self) -> bool:
        """Whether the agents' returns sum to 0, as they would for any policy in a zero-sum game."""
        stakes = max((abs(own or 0) for returns in self.agents.values() for own in returns), default=0)
        return max(map(abs, self.returns)) < 1e-6 * stakes

    @property
    def standing(self) -> dict[str, Any]:
        """The values that `lead_over` compares a later evaluation with."""
        return {"score": self.mean, "cut_off_at": self.cut_off_at, "excess_cost": self.excess_cost or 0.0}

    def lead_over(self, standing: dict[str, Any]) -> float:
        """Positive if this evaluation is better than `standing`: by excess cost first, and then by mean return."""
        if 0 < standing.get("cut_off_at", 0) < max(self.lengths):
            return math.inf  # the other score's episodes were cut off sooner, so it is not comparable
        return standing.get("excess_cost", 0) - (self.excess_cost or 0) or self.mean - standing["score"]

    def to_json(self) -> str:
        optional = ("infos", "agents", "cut_off_at", "stochastic")
        contents = {key: value for key, value in dataclasses.asdict(self).items() if value or key not in optional}
        for key in ("normalized_score", "terminated", "excess_cost", "baselines", "warnings"):
            if contents[key] is None:
                del contents[key]
        return json.dumps({"format_version": FORMAT_VERSION, **contents})

    def __str__(self) -> str:
        lines = [self._return_line()]
        if self.normalized_score is not None:
            lines.append(f"Normalised score: {rounded(self.normalized_score, 1)}")
        for key, mean in self.info_means().items():
            count = len(self.returns) - self.infos[key].count(None)
            name = key if parse_key(key)[1] else f"{key} at the last step"
            lines.append(f"Mean {name} over {count} of {len(self.returns)} episodes: {mean:.4g}")
        lines += [f"Mean return of {agent}: {rounded(mean)}" for agent, mean in self.agent_means().items()]
        if self.excess_cost == 0:
            lines.append("The mean cost meets the limit.")
        if self.terminated is not None:
            lines.append(f"Mean length: {fmean(self.lengths):,.0f}. Terminated: {self.terminated:.0%}")
        if self.baselines:
            lines.append(
                ". ".join(f"{BASELINES[name].capitalize()}: {rounded(x)}" for name, x in self.baselines.items())
            )
        lines += [f"Warning: {in_callers_words(warning)}" for warning in self.warnings or ()]
        if self.baselines and not self.warnings:
            lines.append(f"It has learned: it beats {' and '.join(map(BASELINES.__getitem__, self.baselines))}.")
        return "\n".join(lines)

    def _return_line(self) -> str:
        if not self.ci95:
            return f"Return on {self.env_id} in 1 episode: {rounded(self.mean)}"
        spread = f"std {rounded(self.std or 0)}, 95% interval {rounded(self.ci95[0])} to {rounded(self.ci95[1])}"
        return f"Mean return on {self.env_id} over {len(self.returns)} episodes: {rounded(self.mean)} ({spread})"


def _means(columns: dict[str, list[float | None]]) -> dict[str, float]:
    known = {key: [value for value in values if value is not None] for key, values in columns.items()}
    return {key: fmean(values) for key, values in known.items() if values}


def _student_quantile(degrees: int) -> float:
    """The t value of a two-sided 95% interval. With t = sqrt(degrees) tan(a), a has density cos(a)^(degrees - 1)."""
    angles = np.linspace(0, np.pi / 2, 100_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1))
    return float(degrees**0.5 * np.tan(np.interp(0.95 * mass[-1], mass, angles[1:])))


@dataclass
class Arena:
    """An evaluation environment in which episode k has the same seed for every policy. `each_step` may raise to stop.

    Episodes run one at a time on one thread, because batching changes rounding, which a physics simulation amplifies
    into a different score. Without a time limit, an episode is cut off at CUT_OFF steps, or at training's
    `longest_episode` if that is longer.
    """

    config: EnvConfig
    seed: int
    stream: Stream = Stream.EVALUATION
    log_info: Sequence[str] = ()
    longest_episode: int = 0
    each_step: Callable[[], None] = lambda: None

    @contextmanager
    def opened(
        self, policy: Any, render: bool = False, record: Callable[[gym.Env], gym.Env] | None = None
    ) -> Iterator[Self]:
        """Open the environment, in which opponents may copy `policy`. The global generators are restored on exit."""
        config = dataclasses.replace(self.config, log_info=self.log_info)
        with generators_kept(), ForkedRng(0), torch_threads(1):
            seed_globals(derive_seed(self.seed, self.stream))
            with closing(config.make(render)) as made:
                env = config.for_evaluation(made, policy)
                self._env = record(env) if record else env
                own_limit = config.spec().max_episode_steps or own_time_limit(self._env)
                self.limit = own_limit or max(CUT_OFF, self.longest_episode)
                yield self

    def play(
        self, policy: Any, k: int, stochastic: bool | None = None, epsilon: float = 0.0, video: Path | None = None
    ) -> Outcome:
        env, config = self._env, self.config
        seed_globals(episode_seed := derive_seed(self.seed, self.stream, k))
        # A user's environment may reseed the global generators, so the policy samples from its own.
        needs_own_noise = (samples(policy, stochastic) or epsilon) and not config.is_builtin
        noise = ForkedRng(derive_seed(episode_seed, Stream.GLOBAL)) if needs_own_noise else nullcontext()
        obs, info = env.reset(seed=episode_seed, options=config.options_of(k))
        has_act = hasattr(policy, "act")
        player = (
            Player(policy, env, stochastic, epsilon, config.action_mask) if has_act else FunctionPlayer(policy, env)
        )
        totals, total, actions, ended = Totals(self.log_info, 1), 0.0, list[np.ndarray](), False
        with _filming(env, video) as film:
            while not ended and len(actions) < self.limit:
                with noise:
                    action = player(obs, info)
                actions.append(player.latest)
                obs, given, terminated, truncated, info = env.step(action)
                total, ended = total + (reward := np.asarray(given, float).item()), terminated or truncated
                if not math.isfinite(total):
                    raise NonFiniteError(f"At step {len(actions)} of evaluation episode {k}, the reward is {given}.")
                totals.add([info])
                film()
                self.each_step()
        at_end = snapshot(config.last_infos(info | totals.of(0))), config.agent_returns(env)
        largest = np.abs(np.concatenate(actions)).max(0)
        return Outcome(total, len(actions), bool(terminated), not ended, reward, largest, *at_end)

    def summary(self, algorithm: str, outcomes: list[Outcome]) -> Evaluation:
        env_id, by_agent = self.config.env_id, [own.agent_returns for own in outcomes]
        if was_cut := sum(own.was_cut_off for own in outcomes):
            note(
                f"Note: {env_id} has no time limit, so {was_cut} of {len(outcomes)} episodes were cut off "
                f"at {self.limit:,} steps. --max-episode-steps sets another length."
            )
        returns, lengths = [own.total for own in outcomes], [own.length for own in outcomes]
        result = Evaluation.of(algorithm, SUCCESSORS.get(env_id, env_id), returns, lengths)
        if self.config.reference_returns:
            low, high = self.config.reference_returns
            result = dataclasses.replace(result, normalized_score=100 * (result.mean - low) / (high - low))
        return dataclasses.replace(
            result,
            infos=InfoLog(self.log_info).columns([own.last_infos for own in outcomes]),
            agents={agent: [own.get(agent) for own in by_agent] for agents in by_agent for agent in agents},
            cut_off_at=self.limit if was_cut else 0,
            terminated=fmean(own.terminated for own in outcomes),
        )


def _filming(env: gym.Env, path: Path | None) -> AbstractContextManager[Callable[[], None]]:
    return nullcontext(lambda: None) if path is None else integration("video").filming(env, path)
