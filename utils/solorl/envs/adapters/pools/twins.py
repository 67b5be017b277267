"""The gymnasium ids that tests/test_envpool.py and tests/test_twins.py hold envpool to. `auto` takes no others."""

import re
from typing import Any

from gymnasium.envs.registration import EnvSpec


def _each(pattern: str, *words: str) -> list[str]:
    return [pattern.format(word) for line in words for word in line.split()]


CLASSIC = ("Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0")
WALKERS = [
    env_id for name in ("HalfCheetah", "Hopper", "Swimmer", "Walker2d") for env_id in _each(name + "-v{}", "3 4 5")
]
ARMS = [*_each("{}-v4", "InvertedPendulum InvertedDoublePendulum Reacher")]
ARMS += _each("{}-v5", "InvertedPendulum InvertedDoublePendulum Reacher Pusher")
CHAOTIC = ("Ant-v5", "Humanoid-v5")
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
# These can terminate with no reward, which envpool cannot tell from its time limit on the same step.
CAN_FAIL = [env_id for env_id in MINIGRID if re.search("Lava|DistShift|Memory|RedBlueDoors", env_id)]
TWINS = (*CLASSIC, *WALKERS, *ARMS, *CHAOTIC, *BOX2D, *DM_CONTROL, *MINIGRID)
# The entries of a step's info that the tests find alike too. The others are left out.
SHARED_INFO = dict.fromkeys(WALKERS, ("x_position", "x_velocity"))
PREFIX = "envpool/"  # before envpool's name for a task, which is then evaluated in envpool too


def plain_id(env_id: str) -> str:
    """Without the module that a family is at home in."""
    return re.sub("^(minigrid|shimmy):", "", env_id)


def pool_name(env_id: str) -> str:
    """envpool's, which calls dm_control/ball_in_cup-catch-v0 BallInCupCatch-v1."""
    if not (task := re.fullmatch("dm_control/(.*)-v0", env_id := plain_id(env_id))):
        return env_id.removeprefix(PREFIX)
    return "".join(word[:1].upper() + word[1:] for word in re.split("[-_]", task[1])) + "-v1"


def is_twin(env_id: str, registered: EnvSpec) -> bool:
    """Registered settings are a user's, except in the families that have some as they come."""
    has_settings = registered.kwargs and plain_id(env_id) not in (*BOX2D, *DM_CONTROL, *MINIGRID)
    return plain_id(env_id) in TWINS and is_stock(registered.entry_point) and not has_settings


def is_stock(entry_point: Any) -> bool:
    """A user can register a task of their own under a standard id."""
    home = getattr(getattr(entry_point, "func", entry_point), "__module__", entry_point)
    return str(home).startswith(("gymnasium.", "minigrid.", "shimmy."))
