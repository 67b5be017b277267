"""Which envpool tasks are tested to match gymnasium's ("twins"), and a gymnasium wrapper for any envpool task."""

import re
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from operator import itemgetter
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from solorl.envs.infos import Info, InfoRows
from solorl.envs.lookup import ENVPOOL
from solorl.errors import UserError, near_match
from solorl.records import map_fields
from solorl.spaces import as_value_of

CLASSIC = ("Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0")
CHAOTIC = ("Ant-v5", "Humanoid-v5")
PREFIX = "envpool/"  # an id with this prefix is also evaluated in envpool
NO_LIMIT = 2**31 - 1
OURS_TO_SET = {"num_envs", "batch_size", "num_threads", "seed", "env_seed"}


def _each(pattern: str, *words: str) -> list[str]:
    return [pattern.format(word) for line in words for word in line.split()]


WALKERS = [
    env_id for name in ("HalfCheetah", "Hopper", "Swimmer", "Walker2d") for env_id in _each(name + "-v{}", "3 4 5")
]

ARMS = [*_each("{}-v4", "InvertedPendulum InvertedDoublePendulum Reacher")]

ARMS += _each("{}-v5", "InvertedPendulum InvertedDoublePendulum Reacher Pusher")

BOX2D = _each("{}-v3", "LunarLander LunarLanderContinuous BipedalWalker BipedalWalkerHardcore")

DM_CONTROL = _each(
    "dm_control/{}-v0",
    "acrobot-swingup acrobot-swingup_sparse ball_in_cup-catch cheetah-run pendulum-swingup point_mass-easy",
    "cartpole-balance cartpole-balance_sparse cartpole-swingup cartpole-swingup_sparse reacher-easy reacher-hard",
    "finger-spin finger-turn_easy finger-turn_hard hopper-hop hopper-stand swimmer-swimmer6 swimmer-swimmer15",
    "humanoid-stand humanoid-walk humanoid-run humanoid-run_pure_state walker-stand walker-walk walker-run",
)

MINIGRID = _each(
    "MiniGrid-{}-v0",
    "Empty-5x5 Empty-6x6 Empty-8x8 Empty-16x16 Empty-Random-5x5 Empty-Random-6x6 DistShift1 DistShift2 FourRooms",
    "DoorKey-5x5 DoorKey-6x6 DoorKey-8x8 DoorKey-16x16 LavaGapS5 LavaGapS6 LavaGapS7 Unlock UnlockPickup",
    "LavaCrossingS9N1 LavaCrossingS9N2 LavaCrossingS9N3 LavaCrossingS11N5 RedBlueDoors-6x6 RedBlueDoors-8x8",
    "SimpleCrossingS9N1 SimpleCrossingS9N2 SimpleCrossingS9N3 SimpleCrossingS11N5",
    "KeyCorridorS3R1 KeyCorridorS3R2 KeyCorridorS3R3 KeyCorridorS4R3 KeyCorridorS5R3 KeyCorridorS6R3",
    "MemoryS7 MemoryS9 MemoryS11 MemoryS13 MemoryS13Random MemoryS17Random",
    "MultiRoom-N2-S4 MultiRoom-N4-S5 MultiRoom-N6",
)

# These can terminate with no reward. On the last allowed step, envpool cannot tell that from a truncation.
CAN_FAIL = [env_id for env_id in MINIGRID if re.search("Lava|DistShift|Memory|RedBlueDoors", env_id)]

# Known to differ: Pendulum-v1 (at the speed limit), Humanoid-v4 (no contact forces), CarRacing-v3 (drawing),
# dm_control's cartpoles with several poles (starts) and MiniGrid's ObstructedMaze (grid size and colours).
TWINS = (*CLASSIC, *WALKERS, *ARMS, *CHAOTIC, *BOX2D, *DM_CONTROL, *MINIGRID)

# The info keys that are also tested to match. Other keys are dropped.
SHARED_INFO = dict.fromkeys(WALKERS, ("x_position", "x_velocity"))


def plain_id(env_id: str) -> str:
    """Strip the `minigrid:` or `shimmy:` module prefix."""
    return re.sub("^(minigrid|shimmy):", "", env_id)


def pool_name(env_id: str) -> str:
    """Return envpool's name for a task. For example, dm_control/ball_in_cup-catch-v0 is BallInCupCatch-v1."""
    if not (task := re.fullmatch("dm_control/(.*)-v0", env_id := plain_id(env_id))):
        return env_id.removeprefix(PREFIX)
    return "".join(word[:1].upper() + word[1:] for word in re.split("[-_]", task[1])) + "-v1"


def is_twin(env_id: str, registered: EnvSpec) -> bool:
    """Registered kwargs mean that a user customised the task, except in the families that ship with kwargs."""
    has_settings = registered.kwargs and plain_id(env_id) not in (*BOX2D, *DM_CONTROL, *MINIGRID)
    return plain_id(env_id) in TWINS and is_stock(registered.entry_point) and not has_settings


def is_stock(entry_point: Any) -> bool:
    """Whether the entry point is a library's own. A user can register a different task under a standard id."""
    home = getattr(getattr(entry_point, "func", entry_point), "__module__", entry_point)
    return str(home).startswith(("gymnasium.", "minigrid.", "shimmy."))


def id_for(env_id: str) -> str:
    """Return envpool/NAME for a task that envpool has and that is not a twin. Otherwise return `env_id`."""
    registered = gym.registry.get(plain := plain_id(env_id))
    if plain in TWINS or (registered and not is_stock(registered.entry_point)) or not find_spec("envpool"):
        return env_id
    from envpool.registration import registry

    family = registry.specs.get(pool_name(env_id), ["unknown"])[0]
    return env_id if family in ("unknown", "envpool.atari") else PREFIX + pool_name(env_id)  # Atari has its own path


def find(env_id: str, module: str, kwargs: dict[str, Any], adapter: str) -> EnvSpec | None:
    if not env_id.startswith(PREFIX):
        return None
    return EnvSpec(ENVPOOL, f"{__name__}:one_copy", kwargs={"solorl_name": env_id.removeprefix(PREFIX)})


def settings_of(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Check that envpool has the task and accepts `kwargs`, and return the settings for `make_pool`."""
    try:
        import envpool

        if name not in (known := envpool.list_all_envs()):
            raise UserError(f"envpool has no {name}.{near_match(name, known)}")
        config = envpool.make_spec(name).config
    except ImportError as error:
        raise UserError(f"envpool cannot load {name} here. {error}") from error
    if config.max_num_players > 1:
        raise UserError(f"envpool's {name} has several players, which no script can train on envpool.")
    for key in kwargs.keys() - {*config._fields} | kwargs.keys() & OURS_TO_SET:
        raise UserError(f"envpool's {name} takes no {key!r} from --env-kwargs.{near_match(key, config._fields)}")
    for key, value in kwargs.items():
        try:
            envpool.make_spec(name, **{key: value})
        except (TypeError, ValueError) as error:
            raise UserError(f"envpool's {name} cannot take {value!r} for {key}. Correct --env-kwargs.") from error
    # Without it, ViZDoom's buttons are a Box with no bounds.
    return ({"use_combined_action": True} if "use_combined_action" in config._fields else {}) | kwargs


def make_pool(name: str, seeds: Sequence[int], threads: int, **settings: Any) -> Any:
    import envpool

    try:
        pool = envpool.make_gymnasium(name, num_envs=len(seeds), num_threads=threads, seed=list(seeds), **settings)
    except RuntimeError as error:  # for example, the task's data is not in the wheel
        raise UserError(f"envpool cannot start {name}: {error}") from error
    with warnings.catch_warnings(action="ignore"):
        _ = pool.observation_space, pool.action_space  # built lazily, and they warn about their bounds
    return pool


def one_copy(solorl_name: str, render_mode: str | None = None, **kwargs: Any) -> gym.Env:
    """Make a single environment. It never renders, because rendering in envpool can crash the process."""
    env = PoolEnv(solorl_name, settings_of(solorl_name, kwargs))
    return gym.wrappers.TimeLimit(env, env.time_limit) if 0 < env.time_limit < NO_LIMIT else env


class PoolEnv(gym.Env):
    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        self.name_and_kwargs, self._pool = (name, settings), make_pool(name, [0], 1, **settings)
        self.observation_space, self.action_space = map(
            _mended, (self._pool.observation_space, self._pool.action_space)
        )
        self.time_limit = self._pool.config["max_episode_steps"]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        if options:
            raise UserError("envpool takes no --reset-options.")
        super().reset(seed=seed)
        if seed is not None:  # a pool can be seeded only when it is made
            self._pool.close()
            self._pool = make_pool(self.name_and_kwargs[0], [seed % 2**31], 1, **self.name_and_kwargs[1])
        return self._only(*self._pool.reset())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        obs, reward, terminated, truncated, info = self._pool.step(np.array([action]))
        obs, info = self._only(obs, info)
        return obs, float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def _only(self, obs: Any, info: Info) -> tuple[Any, Info]:
        return as_value_of(self.observation_space, map_fields(itemgetter(0), obs)), InfoRows(info, 1)[0]

    def close(self) -> None:
        self._pool.close()


def _mended(space: Any) -> gym.Space:
    """Sort Dict keys as gymnasium does, and fix unbounded Boxes: envpool gives them the smallest positive `low`."""
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict({name: _mended(space[name]) for name in sorted(space.spaces)})
    if isinstance(space, gym.spaces.Box) and space.dtype.kind == "f":
        is_open = space.low == np.finfo(space.dtype).tiny
        low, high = (np.where(is_open, sign * np.inf, x) for sign, x in ((-1, space.low), (1, space.high)))
        return gym.spaces.Box(low.astype(space.dtype), high.astype(space.dtype), space.shape, space.dtype.type)
    return space
