"""Time a small SAC on Pendulum-v1 beside RLtools, whose training loop is C++. Needs Linux and a C++ compiler.

pip install "rltools[mkl]"
python benchmarks/beside_rltools.py
"""

from contextlib import ExitStack

import tyro
from speed import BUDGET, LOG_OFTEN, TURN_SECONDS, Contender
from works import UNSCALED

# RLtools' defaults. It cannot share a process with torch.
OURS = f"--env-id Pendulum-v1 --hidden-size 64 --batch-size 100 --learning-starts 100 --learning-rate 1e-3 {UNSCALED}"
PEER = """
import contextlib, itertools, sys, time, gymnasium as gym, rltools

def make():
    return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1.0, 1.0)

with contextlib.redirect_stdout(sys.stderr):
    state = rltools.SAC(make, enable_evaluation=False, STEP_LIMIT=1_000_000).State(1)
for step in itertools.count(1):
    state.step()
    if not step % 100:
        print(step, time.time(), flush=True)
"""


def main(seconds: float = 8) -> None:
    """Interleaved, as in speed.py."""
    flags = f"{OURS} --total-timesteps {BUDGET} --run-dir run".split()
    with ExitStack() as cleanup:
        pair = [Contender(["-c", *words], 100, 300, cleanup) for words in ([LOG_OFTEN.format("sac"), *flags], [PEER])]
        for _ in range(round(seconds / TURN_SECONDS)):
            for contender in pair:
                contender.take_turn(TURN_SECONDS)
        ours, theirs = (contender.measure().mean() for contender in pair)
    print(f"Steps/s: solorl {ours:,.0f}, RLtools {theirs:,.0f}. Ratio: {ours / theirs:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
