"""The rows of the score tables: which script trains on which task, and for how long."""

from typing import NamedTuple

SEEDS = (1, 2, 3)
ZOO = "SB3 "  # before an algorithm's name: Stable-Baselines3, with RL Zoo's hyperparameters for the task
LONG_ENV_IDS = ("HalfCheetah-v5", "Walker2d-v5", "Ant-v5", "BipedalWalker-v3")


class Task(NamedTuple):
    script: str
    env_id: str
    budget: int
    floor: float | None = None
    """What the mean over seeds must reach."""
    published: str = ""
    is_held_out: bool = False
    """Whether the script's defaults were chosen without it."""
    flags: str = ""
    has_data: bool = False
    """Whether it learns from mixed_data.py's dataset of the environment, and so counts updates."""

    @property
    def is_long(self) -> bool:
        return self.env_id in LONG_ENV_IDS and not self.has_data

    @property
    def name(self) -> str:
        words = [self.script, self.env_id, str(self.budget), *self.flags.split()]
        return " ".join(words)


def held_out(script: str, env_id: str, budget: int, published: str = "", flags: str = "") -> Task:
    return Task(script, env_id, budget, None, published, True, flags)


BIT_FLIP, DOCK, LOCK, ROOMS = (f"sparse_tasks:{name}-v0" for name in ("BitFlip", "Dock", "Lock", "Rooms"))
HUNDRED, AS_VECTOR = "--eval-episodes 100", "--read-as image=vector"
FETCH_REACH = "gymnasium_robotics:FetchReach-v4"

TABLES = {
    "Policy gradients": [
        Task("ppo", "CartPole-v1", 500_000, 490, "CleanRL 490, Zoo 500"),
        Task("ppo", "Acrobot-v1", 500_000, -90, "CleanRL -86, Zoo -74"),
        Task("ppo", "LunarLander-v3", 1_000_000, 230, "Zoo 242"),
        Task("ppo", "Taxi-v4", 500_000, 7, flags="--eval-episodes 200"),
        held_out("ppo", "MountainCar-v0", 500_000, "CleanRL -200, Zoo -110"),
        Task("ppo_continuous", "Hopper-v5", 1_000_000, 2400, "CleanRL 2,383, Zoo 2,410"),
        Task("ppo_continuous", "Walker2d-v5", 1_000_000, 3000, "CleanRL 2,288, Zoo 3,479"),
        Task("ppo_continuous", "HalfCheetah-v5", 1_000_000, 4500, "CleanRL 1,443, Zoo 5,819"),
        Task("ppo_continuous", "MountainCarContinuous-v0", 1_000_000, 90),
        held_out("ppo_continuous", "InvertedPendulum-v5", 200_000, "CleanRL 963 at 1M"),
        held_out("ppo_continuous", "Ant-v5", 500_000),
        held_out("ppo_continuous", "BipedalWalker-v3", 500_000),
        Task("ppo_lstm", "CartPole-v1", 200_000),
        held_out("ppo_lstm", "Acrobot-v1", 200_000),
        Task("a2c", "CartPole-v1", 500_000, 475, "Zoo 500"),
        Task("a2c", "Acrobot-v1", 500_000, -100, "Zoo -83"),
        held_out("a2c", "InvertedPendulum-v5", 300_000),
        Task("trpo", "Hopper-v5", 1_000_000, 2500, "Zoo 3,618"),
        held_out("trpo", "Acrobot-v1", 200_000, "Zoo -83"),
    ],
    "Values of discrete actions": [
        Task("dqn", "CartPole-v1", 500_000, 450, "CleanRL 489, Zoo 500"),
        Task("dqn", "Acrobot-v1", 500_000, -90, "CleanRL -92, Zoo -77"),
        Task("dqn", "MountainCar-v0", 500_000, -120, "CleanRL -195, Zoo -101"),
        Task("dqn", "LunarLander-v3", 500_000, 200, "Zoo 154 at 100k"),
        Task("c51", "CartPole-v1", 500_000, 450, "CleanRL 481"),
        Task("c51", "Acrobot-v1", 500_000, -100, "CleanRL -88"),
        held_out("c51", "MountainCar-v0", 500_000, "CleanRL -166"),
        Task("qrdqn", "CartPole-v1", 150_000, 475, "Zoo 500"),
        Task("qrdqn", "LunarLander-v3", 500_000, 200, "Zoo 70 at 100k", flags="--eval-episodes 50"),
        Task("pqn", "CartPole-v1", 500_000, 450, "CleanRL 495"),
        Task("pqn", "Acrobot-v1", 500_000, -100, "CleanRL -96"),
        Task("pqn", "MountainCar-v0", 500_000, None, "CleanRL -200"),
        Task("sac_discrete", "CartPole-v1", 150_000, 475),
        Task("sac_discrete", "LunarLander-v3", 500_000, 200, flags="--eval-episodes 50"),
        Task("sac_discrete", "FrozenLake-v1", 100_000, flags=HUNDRED),
        held_out("sac_discrete", "Acrobot-v1", 100_000),
        *(held_out(name, "FrozenLake-v1", 100_000, flags=HUNDRED) for name in ("dqn", "qrdqn", "pqn")),
    ],
    "Actor-critics with replay": [
        Task("flash_sac", "Hopper-v5", 300_000, None, "SAC 2,787 at 1M"),
        Task("sac", "Pendulum-v1", 20_000, -200, "Zoo -157"),
        Task("crossq", "Pendulum-v1", 20_000, -200),
        Task("tqc", "Pendulum-v1", 20_000, -200),
        Task("td3", "Pendulum-v1", 20_000, -200, "Zoo -152"),
        Task("ddpg", "Pendulum-v1", 20_000, -200, "Zoo -152"),
        Task("sac", "HalfCheetah-v5", 100_000, None, "6,156 ± 700"),
        Task("crossq", "HalfCheetah-v5", 100_000, None, "8,112 ± 896"),
        Task("tqc", "HalfCheetah-v5", 100_000, None, "Zoo 12,090 at 1M"),
        Task("td3", "HalfCheetah-v5", 100_000),
        Task("ddpg", "HalfCheetah-v5", 100_000),
        held_out("flash_sac", "InvertedPendulum-v5", 100_000),
        *(held_out(name, "InvertedPendulum-v5", 20_000) for name in ("sac", "crossq", "tqc", "td3", "ddpg")),
    ],
    "Goals and curiosity": [
        Task("dqn_her", BIT_FLIP, 100_000, flags=HUNDRED),
        held_out("dqn_her", "sparse_tasks:Walk-v0", 100_000, flags=HUNDRED),
        Task("sac_her", DOCK, 30_000, flags=HUNDRED),
        Task("sac", DOCK, 30_000, flags=f"{HUNDRED} --log-info is_success"),
        held_out("sac_her", FETCH_REACH, 30_000, "Zoo's TQC -1.7", HUNDRED),
        *(Task(name, LOCK, 300_000) for name in ("ppo_rnd", "ppo_icm", "ppo")),
        *(Task(name, ROOMS, 300_000, flags=AS_VECTOR) for name in ("ppo_rnd", "ppo_icm", "ppo")),
        *(held_out(name, "FrozenLake8x8-v1", 300_000, flags=HUNDRED) for name in ("ppo_rnd", "ppo_icm")),
    ],
    "Stacks of frames": [
        held_out(f"{name}_atari", f"own_tasks:{game}-v0", budget, flags=f"--frame-size 36 {HUNDRED}")
        for game in ("Catch", "Seek")
        for name, budget in {"ppo": 100_000, "pqn": 200_000, "dqn": 200_000, "rainbow": 80_000}.items()
    ],
    "Several agents": [
        Task("mappo", "mpe2.simple_spread_v4", 1_000_000, -18, flags="--eval-episodes 200"),
        held_out("mappo", "mpe2.simple_speaker_listener_v4", 300_000, flags="--eval-episodes 200"),
        Task("ppo_selfplay", "tictactoe_v3", 1_000_000, flags="--eval-episodes 2000"),
        Task("ppo_selfplay", "connect_four_v3", 1_000_000, flags="--eval-episodes 2000"),
        held_out("ppo_selfplay", "go_v6", 200_000, flags='--eval-episodes 200 --env-kwargs {"board_size":5}'),
    ],
    "Recorded data": [
        Task(name, env_id, 20_000, is_held_out=True, has_data=True)
        for env_id in ("Hopper-v5", "HalfCheetah-v5")
        for name in ("bc", "iql", "td3_bc")
    ],
    "Populations": [
        Task("pbt_ppo", "Pendulum-v1", 400_000),
        Task("ars", "Swimmer-v5", 2_000_000, 300, "Zoo 355"),
        Task("openes", "CartPole-v1", 500_000),
        Task("cem_rl", "Pendulum-v1", 30_000, -200),
        *(held_out(name, "Acrobot-v1", 500_000) for name in ("pbt_ppo", "ars", "openes")),
        held_out("cem_rl", "InvertedPendulum-v5", 20_000),
    ],
    "Stable-Baselines3": [
        Task(f"{ZOO}ppo", "CartPole-v1", 100_000),
        Task(f"{ZOO}dqn", "CartPole-v1", 50_000),
        Task(f"{ZOO}dqn", "MountainCar-v0", 120_000),
        Task(f"{ZOO}sac", "Pendulum-v1", 20_000),
    ],
}
TASKS = [task for tasks in TABLES.values() for task in tasks]
