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

from solorl.envs.contract import CUT_OFF
from solorl.envs.guard import own_time_limit
from solorl.envs.info_log import InfoLog, Totals, parse_key
from solorl.envs.infos import snapshot
from solorl.envs.insulation import Insulation
from solorl.envs.source import STAND_INS, EnvSource
from solorl.models.player import Player
from solorl.system.errors import NonFiniteError, note, rounded
from solorl.system.hardware import torch_threads
from solorl.system.seeding import Stream, derive_seed, generators_kept, seed_globals

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Evaluation:
    """Raw episode returns. `std` is the sample deviation and `ci95` Student's interval for the mean."""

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
    source: EnvSource,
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
    source = dataclasses.replace(source, log_info=log_info)
    # The environment has the global generators, so the policy's noise needs its own if that may reseed them.
    needs_own_noise = (stochastic or epsilon) and not source.is_builtin
    with ExitStack() as cleanup:
        cleanup.enter_context(generators_kept())
        cleanup.enter_context(Insulation(0))
        cleanup.enter_context(torch_threads(1))
        seed_globals(derive_seed(seed, stream))
        env = cleanup.enter_context(closing(source.make(render=video is not None)))
        if opponent := getattr(source, "opponent", None):
            from solorl.models.opponents import against

            env = against(env, opponent, policy, source.action_mask)
        env = record(env) if record else env
        limit = source.spec().max_episode_steps or own_time_limit(env) or max(CUT_OFF, longest_episode)
        for k in range(episodes):
            seed_globals(episode_seed := derive_seed(seed, stream, k))
            noise = Insulation(derive_seed(episode_seed, Stream.GLOBAL)) if needs_own_noise else nullcontext()
            obs, info = env.reset(seed=episode_seed, options=source.options_of(k))
            player, total, length, ended = Player(policy, env, stochastic, epsilon, source.action_mask), 0.0, 0, False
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
            last_infos.append(snapshot(source.last_infos(info | totals.of(0))))
            by_agent.append(source.agent_returns(env))
            was_cut += not ended
    if was_cut:
        note(
            f"Note: {source.env_id} has no time limit, so {was_cut} of {episodes} episodes were cut off "
            f"at {limit:,} steps. --max-episode-steps sets another length."
        )
    result = Evaluation.of(algorithm, STAND_INS.get(source.env_id, source.env_id), returns, lengths)
    result = dataclasses.replace(result, cut_off_at=limit if was_cut else 0)
    if source.reference_returns:
        low, high = source.reference_returns
        result = dataclasses.replace(result, normalized_score=100 * (result.mean - low) / (high - low))
    result.agents.update({agent: [own.get(agent) for own in by_agent] for agents in by_agent for agent in agents})
    return dataclasses.replace(result, infos=InfoLog(log_info).columns(last_infos))


def _filming(env: gym.Env, path: Path | None) -> AbstractContextManager[Callable[[], None]]:
    if path is None:
        return nullcontext(lambda: None)
    from solorl.models.video import filming

    return filming(env, path)
