"""Train recipes of the RL Baselines3 Zoo with the Zoo itself and with `--config`, and print their returns.

python benchmarks/zoo.py

The Zoo's last models go through `solorl import-sb3`, so that both sides are evaluated on the same episodes.
"""

import json
import tempfile
from importlib.util import find_spec
from pathlib import Path

import tyro
from scores import python

from solorl.errors import rounded

RECIPES = ("dqn CartPole-v1", "ppo CartPole-v1", "a2c Acrobot-v1", "td3 Pendulum-v1", "sac Pendulum-v1")
EPISODES = 50


def mean_return(model: Path, seed: int) -> float:
    words = ["--model-path", model, "--seed", seed, "--eval-episodes", EPISODES, "--json"]
    return json.loads(python("-m", "evals", *words))["mean"]


def train_ours(algorithm: str, env_id: str, seed: int, folder: Path) -> Path:
    recipes = Path(str(getattr(find_spec("rl_zoo3"), "origin", ""))).with_name("hyperparams") / f"{algorithm}.yml"
    words = ["--config", recipes, "--env-id", env_id, "--seed", seed, "--torch-threads", 1, "--env-workers", 1]
    python("-m", f"algos.{algorithm}", *words, "--run-dir", folder / "ours")
    return folder / "ours"


def train_theirs(algorithm: str, env_id: str, seed: int, folder: Path) -> Path:
    words = [
        "--algo",
        algorithm,
        "--env",
        env_id,
        "--seed",
        seed,
        "--num-threads",
        1,
        "--eval-freq",
        -1,
        "--device",
        "cpu",
    ]
    python("-m", "rl_zoo3.train", *words, "--verbose", 0, "--log-folder", folder)
    statistics = next(folder.rglob("vecnormalize.pkl"), "none")
    words = [next(folder.rglob(f"{env_id}.zip")), "--env-id", env_id, "--vecnormalize", statistics]
    python("-m", "solorl", "import-sb3", *words, "--out", folder / "theirs")
    return folder / "theirs"


def main(recipes: tuple[str, ...] = RECIPES, seeds: tuple[int, ...] = (1, 2, 3)) -> None:
    print("| Recipe | solorl | The Zoo |\n|---|--:|--:|")
    for recipe in recipes:
        algorithm, env_id = recipe.split()
        cells = []
        for train in (train_ours, train_theirs):
            returns = []
            for seed in seeds:
                with tempfile.TemporaryDirectory() as folder:
                    returns.append(mean_return(train(algorithm, env_id, seed, Path(folder)), seed))
            cells.append(", ".join(rounded(value, 0) for value in returns))
        print(f"| {algorithm.upper()}, {env_id} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
