"""How often the verdict at a run's end names the cause of a broken run, and how often it warns of a healthy one.

python benchmarks/verdicts.py

The healthy runs are those of scores.py that reached 0.8.
"""

import importlib
import io
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import tyro
from broken_tasks import SensorFails
from score_results import RESULTS, normalized, read_scores, stored
from score_tasks import TASKS

from solorl.cli import parse_args

CART, BALANCE, OWN = "CartPole-v1", "InvertedPendulum-v5", "broken_tasks"
COSTLY, WIDE, FAILS = (f"--env-wrapper {OWN}:{name}" for name in ("Costly", "Widened", "SensorFails"))
# For words of each cause's warning, the runs that have that cause: script, environment, budget and flags.
BROKEN = {
    "too large": [
        f"ppo {CART} 2e4 --learning-rate 0.3",
        "ppo Acrobot-v1 2e4 --learning-rate 0.2",
        "ppo_continuous Pendulum-v1 3e4 --learning-rate 0.1",
        f"ppo_continuous {BALANCE} 3e4 --learning-rate 0.3",
        f"a2c {CART} 2e4 --learning-rate 1",
        f"dqn {CART} 5e3 --learning-rate 1",
        "td3 Pendulum-v1 2e3 --learning-rate 0.5 --hidden-size 64",
    ],
    "hardly moved": [
        f"ppo {CART} 2e4 --learning-rate 1e-8",
        "ppo_continuous Pendulum-v1 3e4 --learning-rate 1e-7",
        "dqn Acrobot-v1 5e3 --learning-rate 1e-8",
    ],
    "still rising": [
        f"ppo {CART} 3e3",
        f"ppo_continuous {BALANCE} 2e4",
        "ppo_continuous Reacher-v5 1.5e4",
        "ppo_continuous Pendulum-v1 5e4",
        f"trpo {CART} 7e3",
    ],
    "collapsed": [
        f'ppo {CART} 4e4 {FAILS} {{"after":30000}}',
        f'ppo_continuous {BALANCE} 8e4 {FAILS} {{"after":60000}}',
        f'dqn {CART} 1.5e4 {FAILS} {{"after":12000}}',
    ],
    "randomness": [
        f"ppo {OWN}:Corridor 2e4",
        f'ppo {OWN}:Corridor 2e4 --env-kwargs {{"cells":4}}',
        f"a2c {OWN}:Corridor 2e4",
        f"trpo {OWN}:Corridor 2e4",
    ],
    "escaping the costs": [
        f"ppo {CART} 2e4 {COSTLY}",
        f"dqn {CART} 5e3 {COSTLY}",
        f"ppo_continuous {BALANCE} 3e4 {COSTLY}",
        f"ppo_continuous Hopper-v5 3e4 {COSTLY}",
    ],
    "--action-bounds": [
        f"ppo_continuous {OWN}:Dial 4e4",
        f'ppo {OWN}:Dial 3e4 --env-kwargs {{"bound":1000}}',
        f"ppo_continuous Reacher-v5 4e4 {WIDE}",
        f"ppo_continuous Swimmer-v5 4e4 {WIDE}",
    ],
    "--gamma": [
        f"ppo {OWN}:Rent 4e4",
        f"dqn {OWN}:Rent 8e3",
        "ppo_continuous Pendulum-v1 4e4 --gamma 0.3",
        "dqn MountainCar-v0 5e3 --gamma 0.5",
    ],
}


def warnings_of(run: str, seed: int) -> list[str]:
    name, env_id, budget, *flags = run.split()
    script, SensorFails.steps = importlib.import_module(f"algos.{name}"), 0
    flags += ["--env-id", env_id, "--total-timesteps", budget, "--seed", str(seed), "--torch-threads", "1"]
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return script.train(parse_args(script.Args, [*flags, "--run-dir", folder])).evaluation.warnings


def main(seed: int = 3, causes: tuple[str, ...] = tuple(BROKEN), results: Path = RESULTS) -> None:
    """The rules were adjusted on seeds 1 and 2."""
    named = []
    for cause in causes:
        for run in BROKEN[cause]:
            warnings = warnings_of(run, seed)
            named.append(any(cause in warning for warning in warnings))
            if not named[-1]:
                print(f"Missed in {run}:", *warnings, sep="\n  ", flush=True)
    print(f"The cause is named in {sum(named)} of {len(named)} broken runs.")

    known = read_scores(results)
    scored = [pair for task in TASKS for pair in zip(stored(task, known), normalized(task, known), strict=True)]
    healthy = [score for score, share in scored if share >= 0.8 and score.warnings is not None]
    for score in (warned := [score for score in healthy if score.warnings]):
        print(f"{score.task}, seed {score.seed}:", *score.warnings or (), sep="\n  ")
    print(f"There is a warning in {len(warned)} of {len(healthy)} healthy runs.")


if __name__ == "__main__":
    tyro.cli(main)
