"""Playing whole episodes with a policy, in gymnasium. Training runs and `evals` both come here."""

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch

from solorl.envs.infos import InfoLog, Totals, parse_key, snapshot
from solorl.envs.make import CUT_OFF, SUCCESSORS, EnvConfig
from solorl.envs.wrappers import own_time_limit
from solorl.errors import NonFiniteError, UserError, note, rounded
from solorl.integrations import integration
from solorl.records import by_path, map_fields
from solorl.schema import Reader, schema_of
from solorl.seeding import ForkedRng, Stream, derive_seed, generators_kept, seed_globals
from solorl.spaces import Spaces
from solorl.threads import torch_threads

FORMAT_VERSION = 1


def with_env_metadata(policy: Any, spaces: Spaces, config: EnvConfig) -> Any:
    """So that a `Player` reads any environment as training did, and can refuse one that differs."""
    vars(policy)["solorl_trained_on"] = spaces, config.obs_form, config.read_as
    return policy


class Player:
    """A CPU policy playing one episode of `env`: call it with each observation and its info to get the next action."""

    def __init__(
        self, policy: Any, env: gym.Env, stochastic: bool = False, epsilon: float = 0.0, action_mask: bool = True
    ) -> None:
        trained, *reading = getattr(policy, "solorl_trained_on", [None])
        self._schema = schema_of(env, *reading)
        self._read = Reader(self._schema, None if action_mask else "ignored", env)
        if trained and self._schema.spaces != trained:
            raise UserError(
                f"The policy needs {trained}, but this environment has {self._schema.spaces}. The order of keys counts."
            )
        self._policy = policy
        self._stochastic, self._epsilon, self._state = stochastic, epsilon, None

    @torch.no_grad()
    def __call__(self, obs: Any, info: dict[str, Any]) -> Any:
        fields = self._read(obs, info)
        if any(x.dtype.kind == "f" and not np.isfinite(x).all() for x in by_path({"obs": fields["obs"]}).values()):
            raise NonFiniteError(f"In evaluation, the environment returned the observation {obs}.")
        rows = map_fields(lambda field: torch.from_numpy(field[None]), fields)
        action, self._state = self._policy.act(rows["obs"], self._state, rows.get("mask"), stochastic=self._stochastic)
        if self._epsilon and torch.rand(()) < self._epsilon:
            choices = list(self._schema.spaces.action_choices)
            chances = rows.get("mask", torch.ones(1, sum(choices))).float()
            action = torch.cat([part.multinomial(1) for part in chances.split(choices, 1)], 1)
        return self._schema.decode(action.numpy())[0]


@dataclass(frozen=True)
class Evaluation:
    """Raw episode returns. `std` is the sample standard deviation and `ci95` Student's interval for the mean."""

    algorithm: str
    env_id: str
    returns: list[float]
    lengths: list[int]
    mean: float
    std: float | None
    ci95: list[float] | None
    infos: dict[str, list[float | None]] = field(default_factory=dict)
    """For each key of --log-info, its value for each episode."""
    agents: dict[str, list[float | None]] = field(default_factory=dict)
    """If there are several, each one's return in each episode that it took part in."""
    cut_off_at: int = 0
    """The length at which an episode was cut off, for lack of a time limit, if any was."""
    normalized_score: float | None = None
    """The mean, where a dataset's reference returns count as 0 and 100."""

    @classmethod
    def of(cls, algorithm: str, env_id: str, returns: list[float], lengths: list[int]) -> Self:
        mean, count = float(np.mean(returns)), len(returns)
        if count == 1:
            return cls(algorithm, env_id, returns, lengths, mean, None, None)
        std = float(np.std(returns, ddof=1))
        margin = _student_quantile(count - 1) * std / count**0.5
        return cls(algorithm, env_id, returns, lengths, mean, std, [mean - margin, mean + margin])

    def info_means(self) -> dict[str, float]:
        """Over the episodes that had a value."""
        return _means(self.infos)

    def agent_means(self) -> dict[str, float]:
        return _means(self.agents)

    def outlasts(self, cut_off_at: int) -> bool:
        """Whether a score whose episodes were cut off there says nothing beside this one."""
        return 0 < cut_off_at < max(self.lengths)

    def to_json(self) -> str:
        optional = ("infos", "agents", "cut_off_at")
        contents = {key: value for key, value in dataclasses.asdict(self).items() if value or key not in optional}
        if self.normalized_score is None:
            del contents["normalized_score"]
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
        return "\n".join(lines)

    def _return_line(self) -> str:
        if not self.ci95:
            return f"Return on {self.env_id} in 1 episode: {rounded(self.mean)}"
        spread = f"std {rounded(self.std or 0)}, 95% interval {rounded(self.ci95[0])} to {rounded(self.ci95[1])}"
        return f"Mean return on {self.env_id} over {len(self.returns)} episodes: {rounded(self.mean)} ({spread})"


@dataclass(frozen=True)
class Result:
    """What `train` returns. `policy` is on the CPU, in evaluation mode."""

    run_dir: Path
    policy: Any
    evaluation: Evaluation | None


def _means(columns: dict[str, list[float | None]]) -> dict[str, float]:
    known = {key: [value for value in values if value is not None] for key, values in columns.items()}
    return {key: fmean(values) for key, values in known.items() if values}


def _student_quantile(degrees: int) -> float:
    """The two-sided 95% point. With t = sqrt(degrees) tan(a), Student's density in a is cos(a)^(degrees - 1)."""
    angles = np.linspace(0, np.pi / 2, 100_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1))
    return float(degrees**0.5 * np.tan(np.interp(0.95 * mass[-1], mass, angles[1:])))


def evaluate(
    policy: Any,
    algorithm: str,
    config: EnvConfig,
    episodes: int,
    seed: int,
    video: Path | None,
    stochastic: bool = False,
    epsilon: float = 0.0,
    log_info: Sequence[str] = (),
    each_step: Callable[[], None] = lambda: None,
    longest_episode: int = 0,
    record: Callable[[gym.Env], gym.Env] | None = None,
    stream: Stream = Stream.EVALUATION,
) -> Evaluation:
    """Play `episodes`, filming the first if `video` is given, and leave the global random generators as they were.

    Episodes run one at a time on one thread: batching changes rounding, which physics turns into another score.
    With no time limit, one is cut off at CUT_OFF steps, or at training's `longest_episode` if that is more.
    """
    returns, lengths, last_infos, by_agent, was_cut = [], [], [], [], 0
    config = dataclasses.replace(config, log_info=log_info)
    # The environment has the global generators, so the policy's noise needs its own if that may reseed them.
    needs_own_noise = (stochastic or epsilon) and not config.is_builtin
    with ExitStack() as cleanup:
        cleanup.enter_context(generators_kept())
        cleanup.enter_context(ForkedRng(0))
        cleanup.enter_context(torch_threads(1))
        seed_globals(derive_seed(seed, stream))
        env = cleanup.enter_context(closing(config.make(render=video is not None)))
        env = config.for_evaluation(env, policy)
        env = record(env) if record else env
        limit = config.spec().max_episode_steps or own_time_limit(env) or max(CUT_OFF, longest_episode)
        for k in range(episodes):
            seed_globals(episode_seed := derive_seed(seed, stream, k))
            noise = ForkedRng(derive_seed(episode_seed, Stream.GLOBAL)) if needs_own_noise else nullcontext()
            obs, info = env.reset(seed=episode_seed, options=config.options_of(k))
            player, total, length, ended = Player(policy, env, stochastic, epsilon, config.action_mask), 0.0, 0, False
            totals = Totals(log_info, 1)
            with _filming(env, video if k == 0 else None) as film:
                while not ended and length < limit:
                    with noise:
                        action = player(obs, info)
                    obs, reward, terminated, truncated, info = env.step(action)
                    total, length, ended = total + np.asarray(reward, float).item(), length + 1, terminated or truncated
                    if not math.isfinite(total):
                        raise NonFiniteError(f"At step {length} of evaluation episode {k}, the reward is {reward}.")
                    totals.add([info])
                    film()
                    each_step()
            returns.append(total)
            lengths.append(length)
            last_infos.append(snapshot(config.last_infos(info | totals.of(0))))
            by_agent.append(config.agent_returns(env))
            was_cut += not ended
    if was_cut:
        note(
            f"Note: {config.env_id} has no time limit, so {was_cut} of {episodes} episodes were cut off "
            f"at {limit:,} steps. --max-episode-steps sets another length."
        )
    result = Evaluation.of(algorithm, SUCCESSORS.get(config.env_id, config.env_id), returns, lengths)
    result = dataclasses.replace(result, cut_off_at=limit if was_cut else 0)
    if config.reference_returns:
        low, high = config.reference_returns
        result = dataclasses.replace(result, normalized_score=100 * (result.mean - low) / (high - low))
    result.agents.update({agent: [own.get(agent) for own in by_agent] for agents in by_agent for agent in agents})
    return dataclasses.replace(result, infos=InfoLog(log_info).columns(last_infos))


def _filming(env: gym.Env, path: Path | None) -> AbstractContextManager[Callable[[], None]]:
    return nullcontext(lambda: None) if path is None else integration("video").filming(env, path)
