"""Step all sub-environments of a JAX simulator in one compiled call, without reading anything back from the device."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from solorl.device import to_array, to_tensor
from solorl.envs.backend import ResetResult, SubEnv
from solorl.envs.infos import Info, InfoRows, LazySequence, empty_reset_infos
from solorl.envs.make import EnvProbe
from solorl.envs.stats import EpisodeStatistics
from solorl.envs.vector import Envs, Step
from solorl.errors import NonFiniteError, note
from solorl.integrations.jax_tasks import first_key, load
from solorl.population import Episodes
from solorl.records import Fields, map_fields

# The error message for each fault code in a step's ledger.
FAULTS = (
    "",
    "the policy's action for environment {} is not finite, or is out of range",
    "the observation from environment {} is not finite, or is outside its space",
    "the reward from environment {} is not finite",
    "the first observation from environment {} is not finite, or is outside its space",
)
MOST_UNCOUNTED = 128  # vector steps


class Stepped(NamedTuple):
    """A `StepResult` of tensors, with a row for every sub-environment. Non-finite values are replaced by 0."""

    fields: Fields
    final_fields: Fields
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Sequence[Info]
    reset_info: Sequence[Info | None]
    ledger: jax.Array
    """[3, env]: reward, episode ended, fault code. No tensor shares its memory, so a script cannot alter the
    metrics."""


def device_beside(device: torch.device) -> Any:
    if device.type == "cuda":
        try:
            return jax.devices("cuda")[torch.cuda.current_device()]
        except RuntimeError:
            note(
                "Note: this JAX cannot use the GPU, so the simulator runs on the CPU. For the GPU, run: "
                'pip install "jax[cuda13]"'
            )
    return jax.devices("cpu")[0]


class Batch:
    def __init__(self, example: EnvProbe, time_limit: int, subenvs: Sequence[SubEnv], device: torch.device) -> None:
        self._read, self._time_limit = partial(example.schema.encode, rows=(len(subenvs),), xp=jnp), time_limit
        self._space: Any = example.env.action_space
        self._beside = device_beside(device)
        name, kwargs = example.env.get_wrapper_attr("name_and_kwargs")
        self._simulator = load(name, kwargs, self._beside)
        keys = np.array([first_key(np.random.default_rng(copy.seed)) for copy in subenvs])
        self._first_keys, self._positions, self._count = jax.device_put(keys, self._beside), None, len(subenvs)
        self._home = torch.device("cpu") if self._beside.platform == "cpu" else device
        self._to_tensor: Any = torch.from_dlpack if self._home == device else lambda x: torch.from_dlpack(x).to(device)
        self._reset, self._step = jax.jit(self._reset_all), jax.jit(self._step_all, donate_argnums=0)

    def reset(self) -> ResetResult:
        self._positions, self._next_obs = self._reset(self._positions.next_key if self._positions else self._first_keys)
        return ResetResult({"obs": map_fields(self._to_tensor, self._next_obs)}, [{} for _ in range(self._count)])

    def step(self, actions: Any, live: np.ndarray | None = None) -> Stepped:
        """Sub-environments that are not `live` are not stepped."""
        return self.send(actions, live)()

    def send(self, actions: Any, live: np.ndarray | None = None) -> Callable[[], Stepped]:
        # Copy: DLPack takes no strides or gradients, and JAX may read the actions after the script changes them.
        own = torch.as_tensor(actions).detach().to(self._home, torch.float32, copy=True).contiguous()
        # On the CPU, a NumPy view is about 0.1 ms faster than DLPack.
        shared = own.numpy() if own.is_cpu else jax.dlpack.from_dlpack(own)
        waiting = None if live is None else (live, self._next_obs)
        self._positions, self._next_obs, *results = self._step(self._positions, shared, waiting)
        return partial(self._stepped, self._next_obs, *results)

    def _stepped(self, next_obs: Any, final_obs: Any, reward: Any, done: Any, info: Info, ledger: jax.Array) -> Stepped:
        fields = ({"obs": map_fields(self._to_tensor, obs)} for obs in (next_obs, final_obs))
        infos = LazySequence(lambda: InfoRows(jax.device_get(info), self._count))
        reset_infos = LazySequence(lambda: empty_reset_infos(np.asarray(ledger)[1].nonzero()[0], self._count))
        rest = self._to_tensor(reward), *self._to_tensor(done)
        return Stepped._make((*fields, *rest, infos, reset_infos, ledger))

    def apply(self, function: Any) -> None:
        return None

    def when_free(self, job: Callable[[], None]) -> None:
        job()

    def close(self) -> None:
        self._positions = None

    # The rest is traced by JAX.

    def _reset_all(self, keys: jax.Array) -> tuple[Any, Any]:
        positions, obs = jax.vmap(self._simulator.reset)(keys)
        return positions, self._read(obs)

    def _step_all(self, before: Any, given: jax.Array, waiting: tuple[jax.Array, Any] | None) -> Any:
        actions, is_action = self._to_env_actions(given)
        positions, obs, reward, terminated, truncated, info = jax.vmap(self._simulator.step)(before, actions)
        final_obs = self._read(obs)
        truncated |= positions.elapsed >= self._time_limit
        if waiting:
            live, next_obs = waiting
            positions, final_obs = _where(live, (positions, final_obs), (before, next_obs))
            terminated, truncated = terminated & live, truncated & live
        ended = terminated | truncated
        positions, next_obs = jax.lax.cond(
            ended.any(),
            lambda: _where(ended, self._reset_all(positions.next_key), (positions, final_obs)),
            lambda: (positions, final_obs),
        )
        fault = jnp.select([~is_action, ~_finite(final_obs), ~_finite(reward), ~_finite(next_obs)], [1, 2, 3, 4])
        ledger = jnp.stack([reward, ended, fault])
        next_obs, final_obs, reward = jax.tree.map(
            lambda x: jnp.where(jnp.isfinite(x), x, 0), (next_obs, final_obs, reward)
        )
        return positions, next_obs, final_obs, reward, jnp.stack([terminated, truncated]), info, ledger

    def _to_env_actions(self, given: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Like `Schema.decode`, but also returns whether each row is a valid action."""
        space, dtype = self._space, jax.dtypes.canonicalize_dtype(self._space.dtype)
        actions = given.reshape(-1, *space.shape)
        if isinstance(space, gym.spaces.Discrete):
            return actions.astype(dtype), (actions >= 0) & (actions < space.n)
        actions = actions if space.dtype.kind == "f" else actions.round()
        return actions.clip(space.low, space.high).astype(dtype), _finite(given)


def _where(rows: jax.Array, chosen: Any, others: Any) -> Any:
    return jax.tree.map(partial(jax.vmap(jnp.where), rows), chosen, others)


def _finite(fields: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(x).reshape(len(x), -1).all(1) for x in jax.tree.leaves(fields)]).all(0)


class DeferredStatistics(EpisodeStatistics):
    """Reads the steps' ledgers in batches, so that a step does not have to wait for the device."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._deferred: list[tuple[int, np.ndarray | None, jax.Array, Sequence[Info]]] = []

    def defer(self, stepped: Stepped, rows: np.ndarray | None) -> None:
        self._deferred.append(
            (self.advance_clock(len(self.share if rows is None else rows)), rows, stepped.ledger, stepped.info)
        )
        if len(self._deferred) >= MOST_UNCOUNTED:
            self.flush()

    def flush(self) -> None:
        deferred, self._deferred = self._deferred, []
        for start, rows, ledger, infos in deferred:
            reward, ended, fault = np.asarray(ledger) if rows is None else np.asarray(ledger)[:, rows]
            for place in fault.nonzero()[0][:1]:
                what = FAULTS[int(fault[place])].format(self.share[place if rows is None else rows[place]])
                raise NonFiniteError(f"At step {self.step_number(start, place)}, {what}.")
            if rows is not None and self._reads_infos:
                infos = [infos[row] for row in rows]
            self.add(start, rows, reward, ended.nonzero()[0], infos)


class JaxEnvs(Envs):
    """`Envs` over a `Batch`."""

    stats_type = DeferredStatistics
    stats: DeferredStatistics
    _backend: Any

    def reset(self) -> Tensor:
        self._require_idle()
        self.stats.restart()
        with self._signals.saves_if_hung:
            self.latest, self.reset_info = self._backend.reset()
        self._require_finite(map_fields(to_array, self.latest), "reset")
        return self.latest["obs"]

    def step(self, action: Tensor, live: np.ndarray | None = None) -> Step:
        """If `live` is given, only its rows of the result are meaningful."""
        self._require_idle()
        return self._finish(partial(self._backend.step, action, live), None if live is None else live.nonzero()[0])

    def send(self, action: Tensor) -> None:
        self._require_idle()
        self._sent = self._backend.send(action)
        self.stats.mark_sent()

    def receive(self) -> Step:
        return self._finish(self._take_sent(), None)

    def _finish(self, get_result: Callable[[], Stepped], rows: np.ndarray | None) -> Step:
        stepped = self._wait_for(get_result)
        self.latest = stepped.fields
        self.stats.defer(stepped, rows)
        return Step(stepped.fields["obs"], stepped.final_fields["obs"], *stepped[2:7])

    def play_episodes(
        self, members: int, act: Callable[..., Tensor], to_bounds: Callable[[Tensor], Tensor]
    ) -> Episodes:
        """A compiled step has fixed shapes, so episodes start together, and finished ones idle until the last ends."""
        count, records, players = self.num_envs, [], []
        with torch.inference_mode():
            for first in range(0, members, count):
                playing = first + np.arange(count)
                live, member_of_row = playing < members, to_tensor(playing % members, self.device)
                row_of_member = (torch.arange(members, device=self.device) - first) % count
                while live.any():
                    obs = self.latest["obs"]
                    action = act(obs) if members == count else act(obs[row_of_member])[member_of_row]
                    step = self.step(to_bounds(action), live)
                    record = step.transition(obs, action)
                    if live.mean() < 0.25:  # drop idle rows, or one long episode would use a lot of memory
                        record = map_fields(itemgetter(to_tensor(live.nonzero()[0], self.device)), record)
                    records.append(record)
                    players.append(playing[live] if live.mean() < 0.25 else np.where(live, playing, -1))
                    live = live & ~to_array(step.terminated | step.truncated)
        player = np.concatenate(players)
        real, player = to_tensor((player >= 0).nonzero()[0], self.device), player[player >= 0]
        steps = map_fields(lambda *fields: torch.cat(fields).index_select(0, real), *records)
        returns, lengths = np.bincount(player, to_array(steps.reward), members), np.bincount(player, minlength=members)
        return Episodes(to_tensor(returns.astype("f"), self.device), to_tensor(lengths, self.device), steps)


ENVS = JaxEnvs
