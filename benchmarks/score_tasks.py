"""The tasks that scores.py asks "does it learn?" on, and which script trains on which, for how long."""

from typing import NamedTuple

PEER = "SB3 "  # before an algorithm's name: Stable-Baselines3, with its defaults
MAIN_SCRIPTS = {"ppo": "PPO", "ppo_continuous": "PPO", "flash_sac": "SAC", "dqn": "DQN"}  # and the peer's algorithm


class Problem(NamedTuple):
    title: str
    env_id: str
    best: float | None = None
    """The best known mean return, unless a script's median in the results is higher."""
    flags: str = ""
    episodes: int = 100
    is_held_out: bool = False
    """No default may be chosen by its results."""
    is_long: bool = False
    cost_limit: float | None = None
    """Random play would break it, so 0 is the return of doing nothing, and also of a run that ends 5% over it."""


class Task(NamedTuple):
    script: str
    problem: Problem
    budget: int
    skilled: float = 0.0
    """If it learns from mixed_data.py's dataset, and so counts updates: the share of it that is not random play."""
    episodes: int = 0
    """In place of the problem's, where each is slow to play."""

    @property
    def name(self) -> str:
        return f"{self.script} {self.problem.title} {self.budget}"

    @property
    def seeds(self) -> range:
        if self.script.startswith(PEER):
            return range(1, 2)
        return range(1, 6 if self.script in MAIN_SCRIPTS and not self.problem.is_long else 4)


def held_out(title: str, env_id: str, best: float | None = None, flags: str = "", episodes: int = 100) -> Problem:
    return Problem(title, env_id, best, flags, episodes, is_held_out=True)


def mujoco(name: str, best: float) -> Problem:
    return Problem(name, f"{name}-v5", best, episodes=10, is_long=True)


MOTOR, LIMIT, SMALL_FRAMES = "gym_electric_motor:{}-v0", "--max-episode-steps 200", "--frame-size 36"

# Defaults are chosen on these.
CARTPOLE = Problem("CartPole", "CartPole-v1", 500, episodes=20)
ACROBOT = Problem("Acrobot", "Acrobot-v1", -74, episodes=20)
MOUNTAIN_CAR = Problem("MountainCar", "MountainCar-v0", -98, episodes=20)
LUNAR_LANDER = Problem("LunarLander", "LunarLander-v3", 270, episodes=50)
SWING = Problem("Swing", "own_tasks:Swing", 19_860, episodes=50)
SWITCHED_MOTOR = Problem("Finite-CC-PermExDc", MOTOR.format("Finite-CC-PermExDc"), flags=LIMIT, episodes=50)
PENDULUM = Problem("Pendulum", "Pendulum-v1", -140, episodes=50)
INVERTED_PENDULUM = Problem("InvertedPendulum", "InvertedPendulum-v5", 1000, episodes=10)
CONTINUOUS_CAR = Problem("MountainCarContinuous", "MountainCarContinuous-v0", 95, episodes=10)
INVENTORY = Problem("InvManagementLostSales", "or_gym_inventory:or_gym_inventory/InvManagementLostSales-v0")
MOTOR_VOLTAGE = Problem("Cont-CC-PermExDc", MOTOR.format("Cont-CC-PermExDc"), -4.2, LIMIT, episodes=50)
RECALL = Problem("RepeatPreviousEasy", "popgym:popgym-RepeatPreviousEasy-v0", 1)
LOCK = Problem("Lock", "sparse_tasks:Lock-v0", 1, episodes=2)
SAFE = Problem("Safe", "sparse_tasks:Safe-v0", 1, episodes=2)
LARGE_LAKE = Problem("FrozenLake8x8", "FrozenLake8x8-v1", 0.86)
BIT_FLIP = Problem("BitFlip", "sparse_tasks:BitFlip-v0", -6.5)
ARRIVE = Problem("Arrive", "sparse_tasks:Arrive-v0", 1)
CATCH = Problem("Catch", "own_tasks:Catch-v0", 1, SMALL_FRAMES)
SEEK = Problem("Seek", "own_tasks:Seek-v0", 16.7, SMALL_FRAMES)
SPEAKER = Problem("simple_speaker_listener", "mpe2.simple_speaker_listener_v4", -7)
TIC_TAC_TOE = Problem("tictactoe", "tictactoe_v3", 0.92, episodes=500)
DELIVERY = Problem("Delivery", "solorl.tasks:Delivery-v0", 24.03, cost_limit=25)
LONG_RECALL = Problem("Recall", "memory_tasks:Recall-v0", 1)
PARCELS = Problem("Parcels", "set_tasks:Parcels-v0", 20)
HOPPER, WALKER, CHEETAH = mujoco("Hopper", 3500), mujoco("Walker2d", 4600), mujoco("HalfCheetah", 8100)

# These are only reported.
LAKE = held_out("FrozenLake", "FrozenLake-v1", 0.74, episodes=300)
TAXI = held_out("Taxi", "Taxi-v4", 7.9)
HIGHER_LOWER = held_out("HigherLowerEasy", "popgym:popgym-HigherLowerEasy-v0")
SWITCHED_SERIES = held_out("Finite-CC-SeriesDc", MOTOR.format("Finite-CC-SeriesDc"), flags=LIMIT, episodes=50)
REACHER = held_out("Reacher", "Reacher-v5", -3.7)
DOUBLE_PENDULUM = held_out("InvertedDoublePendulum", "InvertedDoublePendulum-v5", 9360, episodes=10)
LANE = held_out("lane-keeping", "highway_env:lane-keeping-v0", episodes=10)
NEWSVENDOR = held_out("Newsvendor", "or_gym_inventory:or_gym_inventory/Newsvendor-v0", episodes=300)
SERIES_VOLTAGE = held_out("Cont-CC-SeriesDc", MOTOR.format("Cont-CC-SeriesDc"), flags=LIMIT, episodes=50)
NO_VELOCITY = held_out("PositionOnlyCartPoleEasy", "popgym:popgym-PositionOnlyCartPoleEasy-v0", 1, episodes=20)
LONG_LOCK = held_out("Lock of 30", "sparse_tasks:Lock-v0", 1, '--env-kwargs {"length":30,"code":7}', episodes=2)
WALK = held_out("Walk", "sparse_tasks:Walk-v0", -8.4)
DOCK = held_out("Dock", "sparse_tasks:Dock-v0", -6.2)
CROSSING = held_out("Crossing", "own_tasks:Crossing-v0", 1, SMALL_FRAMES)
SPREAD = held_out("simple_spread", "mpe2.simple_spread_v4", -15)
GO = held_out("go", "go_v6", 0.98, '--env-kwargs {"board_size":5}')
AUCTION = Problem("Auction", "limited_tasks:Auction-v0", 8.165, episodes=300, is_held_out=True, cost_limit=2500)
SLOW_HOPPER = Problem("Hopper with a speed limit", "limited_tasks:SlowHopper-v0", 1713, "", 20, True, True, 25)
MEDIUM_RECALL = held_out("RepeatPreviousMedium", "popgym:popgym-RepeatPreviousMedium-v0", 1)
ROUTE = held_out("Route", "set_tasks:Route-v0", 20)


def rows(scripts: str, budgets: dict[Problem, int], skilled: float = 0.0) -> list[Task]:
    return [Task(script, problem, budget, skilled) for script in scripts.split() for problem, budget in budgets.items()]


DISCRETE = (CARTPOLE, ACROBOT, SWING, SWITCHED_MOTOR, LAKE, HIGHER_LOWER, SWITCHED_SERIES)
CONTINUOUS = (PENDULUM, INVERTED_PENDULUM, INVENTORY, MOTOR_VOLTAGE)
CONTINUOUS_HELD_OUT = (REACHER, DOUBLE_PENDULUM, LANE, NEWSVENDOR, SERIES_VOLTAGE)

TABLES = {
    "Main scripts": [
        *rows("ppo", dict.fromkeys(DISCRETE, 200_000) | {LUNAR_LANDER: 1_000_000, TAXI: 500_000}),
        *rows("dqn", dict.fromkeys(DISCRETE, 100_000) | {MOUNTAIN_CAR: 200_000, LUNAR_LANDER: 300_000, TAXI: 100_000}),
        *rows("ppo_continuous", dict.fromkeys(CONTINUOUS + CONTINUOUS_HELD_OUT, 300_000)),
        *rows("flash_sac", dict.fromkeys((*CONTINUOUS, CONTINUOUS_CAR, *CONTINUOUS_HELD_OUT), 20_000)),
    ],
    "Other scripts": [
        *rows("a2c trpo", {ACROBOT: 200_000, HIGHER_LOWER: 200_000}),
        *rows("ppo_lstm", {RECALL: 200_000, NO_VELOCITY: 200_000}),
        *rows("ppo_transformer", {RECALL: 200_000, LONG_RECALL: 400_000, MEDIUM_RECALL: 500_000, NO_VELOCITY: 200_000}),
        *rows("ppo_lagrangian", {DELIVERY: 200_000, AUCTION: 300_000}),
        *rows("ppo", {PARCELS: 60_000, ROUTE: 60_000}),
        *rows("c51 qrdqn", {SWING: 50_000, LAKE: 100_000}),
        *rows("pqn", {CARTPOLE: 500_000, SWING: 200_000, LAKE: 200_000}),
        *rows("sac_discrete", {ACROBOT: 100_000, LAKE: 100_000}),
        *rows("sac tqc ddpg", {PENDULUM: 10_000, LANE: 10_000}),
        *rows("crossq", {INVENTORY: 20_000, LANE: 10_000}),
        *rows("td3 cem_rl", {INVERTED_PENDULUM: 20_000, LANE: 10_000}),
        *rows("dqn_her", {BIT_FLIP: 100_000, WALK: 100_000}),
        *rows("sac_her", {ARRIVE: 20_000, DOCK: 20_000}),
        *rows("ppo_rnd ppo_icm", {LOCK: 200_000, SAFE: 200_000, LARGE_LAKE: 300_000, LONG_LOCK: 300_000}),
        *rows("ppo_atari", {SEEK: 100_000, CROSSING: 100_000}),
        *rows("pqn_atari", {CATCH: 200_000, CROSSING: 100_000}),
        *rows("dqn_atari", {CATCH: 50_000, CROSSING: 50_000}),
        *rows("rainbow_atari", {SEEK: 60_000, CROSSING: 50_000}),
        *rows("mappo", {SPEAKER: 300_000, SPREAD: 500_000}),
        *rows("ppo_selfplay", {TIC_TAC_TOE: 200_000, GO: 200_000}),
        *(Task("alphazero", game, 10_000, episodes=count) for game, count in {TIC_TAC_TOE: 60, GO: 15}.items()),
        *rows("bc", {PENDULUM: 10_000, REACHER: 10_000}, skilled=1),
        *rows("iql td3_bc", {PENDULUM: 20_000, REACHER: 20_000}, skilled=0.25),
        *rows("pbt_ppo ars openes", {ACROBOT: 500_000, HIGHER_LOWER: 500_000}),
    ],
    "Long runs": [
        *rows("ppo_continuous", dict.fromkeys((HOPPER, WALKER, CHEETAH), 1_000_000)),
        *rows("ppo_lagrangian", {SLOW_HOPPER: 2_000_000}),
        *rows("flash_sac", {HOPPER: 300_000}),
        *rows("sac crossq tqc td3 ddpg", {CHEETAH: 100_000}),
    ],
}


def peer_of(task: Task) -> Task:
    return task._replace(script=PEER + MAIN_SCRIPTS[task.script])


TASKS = [task for tasks in TABLES.values() for task in tasks]
PEER_TASKS = [*map(peer_of, TABLES["Main scripts"])]
