"""What speed.py times: each job for the peers, and our commands for the same job."""

from dataclasses import dataclass, field
from typing import Any

PEERS = ("stable_baselines3", "sbx")
PEER_LEARNING_STARTS = 100  # of the work with replay and wide networks

# The peers' defaults, in our flags.
PEER_PPO = (
    "--num-envs 1 --num-steps 2048 --num-minibatches 32 --update-epochs 10 --learning-rate 3e-4 --no-anneal-lr "
    "--gamma 0.99 --gae-lambda 0.95 --ent-coef 0 --hidden-size 64 --activation tanh --no-norm-obs --no-norm-reward"
)
PEER_DQN = (
    "--num-envs 1 --train-frequency 4 --batch-size 32 --learning-starts 100 --learning-rate 1e-4 --no-anneal-lr "
    "--target-network-frequency 10000 --end-e 0.05 --exploration-fraction 0.001 --buffer-size 1e6 "
    "--hidden-size 64 --n-step 1 --no-double-q --no-norm-obs --no-norm-reward"
)
UNSCALED, ONE_BY_ONE = "--no-norm-obs --no-norm-reward", "--num-envs 1 --train-frequency 1"
PEER_DQN_ATARI = (
    f"--optimizer adam --learning-rate 1e-4 --max-grad-norm 10 --learning-starts {PEER_LEARNING_STARTS} "
    "--buffer-size 1e5 --end-e 0.05 --exploration-fraction 1e-5 --no-norm-reward"
)
PEER_ACTOR_CRITIC = f"--learning-starts {PEER_LEARNING_STARTS} --batch-size 256 --learning-rate 3e-4 {UNSCALED}"
PEER_TD3 = f"{PEER_ACTOR_CRITIC} --exploration-noise 0 --no-layer-norm --no-anneal-lr"
# The defaults of ppo_continuous.py, in the peer's arguments.
OUR_SIZES = {"n_envs": 32, "n_steps": 64, "batch_size": 256, "n_epochs": 4, "learning_rate": 1e-3, "gamma": 0.993}
OUR_PPO = OUR_SIZES | {"gae_lambda": 0.98, "policy_kwargs": {"activation_fn": "ReLU", "log_std_init": -0.5}}


@dataclass(frozen=True)
class Work:
    """One job for the peers, and the rows of ours that are set against it as {title: flags}."""

    script: str
    env_id: str
    rows: dict[str, str]
    peer_kwargs: dict[str, Any] = field(default_factory=dict)
    wide: bool = False
    """networks on which torch gains from every core, and a step is slow"""
    learning_starts: int = PEER_LEARNING_STARTS
    """ours, on wide networks"""
    peers: tuple[str, ...] = PEERS
    device: str = "cpu"
    time_factor: float = 1
    """for work whose marks are seconds apart"""

    def learning_starts_of(self, name: str) -> int:
        return (PEER_LEARNING_STARTS if name in PEERS else self.learning_starts) if self.wide else 0

    @property
    def warm_up_steps(self) -> int:
        """Steps of learning until all that compiles has compiled, which PPO does in its second rollout."""
        rollout = self.peer_kwargs.get("n_envs", 0) * self.peer_kwargs.get("n_steps", 0)
        return 2 * rollout or (300 if self.wide else 4096)


WORKS = {
    "ppo": Work(
        "ppo_continuous",
        "Hopper-v5",
        {"PPO, Hopper-v5, both on envpool with our hyperparameters": ""},
        peer_kwargs=OUR_PPO | {"envpool": True},
        peers=PEERS[:1],
    ),
    "dqn": Work(
        "dqn",
        "CartPole-v1",
        {"DQN, CartPole-v1, Stable-Baselines3's hyperparameters": PEER_DQN},
        peer_kwargs={
            "target_update_interval": 10_000,
            "exploration_fraction": 0.001,
            "policy_kwargs": {"net_arch": [64, 64]},
        },
    ),
    "sac": Work(
        "sac",
        "Hopper-v5",
        {
            "SAC, Hopper-v5, the peers' hyperparameters": PEER_ACTOR_CRITIC,
            "SAC, the same in float32": f"{PEER_ACTOR_CRITIC} --precision fp32",
        },
        wide=True,
    ),
    "td3": Work(
        "td3",
        "Hopper-v5",
        {
            "TD3, Hopper-v5, SBX's hyperparameters": PEER_TD3,
            "TD3, the same in float32": f"{PEER_TD3} --precision fp32",
        },
        peer_kwargs={"learning_rate": 3e-4, "policy_kwargs": {"net_arch": [256, 256]}},
        wide=True,
    ),
    "sac_her": Work(
        "sac_her",
        "sparse_tasks:Dock-v0",
        {"SAC with hindsight, Dock, Stable-Baselines3's hyperparameters": f"{PEER_ACTOR_CRITIC} {ONE_BY_ONE}"},
        peer_kwargs={"hindsight": True},
        wide=True,
        peers=PEERS[:1],
    ),
    "dqn_her": Work(
        "dqn_her",
        "sparse_tasks:BitFlip-v0",
        {"DQN with hindsight, BitFlip, Stable-Baselines3's hyperparameters": PEER_DQN.replace(" --n-step 1", "")},
        peer_kwargs={"hindsight": True, "exploration_fraction": 0.001},
        peers=PEERS[:1],
    ),
    "camera": Work(
        "ppo",
        "own_tasks:LargeReach-v0",
        {"PPO, an 80 x 80 camera and two dials, Stable-Baselines3's hyperparameters": PEER_PPO},
        wide=True,
        learning_starts=0,
        peers=PEERS[:1],
        time_factor=6,
    ),
    "ppo_atari": Work(
        "ppo_atari",
        "BreakoutNoFrameskip-v4",
        {"PPO, Breakout, the paper's hyperparameters": "", "PPO, Breakout, the same in float32": "--precision fp32"},
        peer_kwargs={
            **{"n_steps": 128, "batch_size": 256, "n_epochs": 3, "learning_rate": 2.5e-4},
            **{"clip_range": 0.1, "vf_coef": 1.0, "ent_coef": 0.01},
        },
        wide=True,
        peers=PEERS[:1],
        time_factor=4,
    ),
    "dqn_atari": Work(
        "dqn_atari",
        "BreakoutNoFrameskip-v4",
        {
            "DQN, Breakout, Stable-Baselines3's hyperparameters": PEER_DQN_ATARI,
            "DQN, Breakout, the same in float32": f"{PEER_DQN_ATARI} --precision fp32",
        },
        peer_kwargs={"buffer_size": 100_000, "exploration_fraction": 1e-5},
        wide=True,
        peers=PEERS[:1],
        time_factor=2,
    ),
}
