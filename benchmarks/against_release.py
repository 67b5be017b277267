"""Time each row of speed.py in this checkout and in a release, turn and turn about.

python benchmarks/against_release.py --release d9ad8f7
"""

import os
import shutil
import tarfile
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import tyro
from speed import TURN_SECONDS, Contender, our_command
from works import WORKS, without_compiling

ROOT = Path(__file__).resolve().parent.parent


def main(release: str, seconds: float = 12, works: tuple[str, ...] = tuple(WORKS), compiled: bool = True) -> None:
    """`release` names an archive in tests/fixtures/releases. Each side gets `seconds` of turns after its warm-up."""
    print("| Work | Steps/s: now | Release | Ratio (range) |\n|---|--:|--:|--:|")
    with (
        tempfile.TemporaryDirectory() as source,
        tarfile.open(ROOT / f"tests/fixtures/releases/{release}.tar.gz") as tar,
    ):
        tar.extractall(source, filter="data")
        shutil.copy(ROOT / "utils/solorl/tasks.py", Path(source, "utils/solorl"))  # both sides play the same tasks
        for work in (WORKS[name] if compiled else without_compiling(WORKS[name]) for name in works):
            for title in work.rows:
                with ExitStack() as cleanup:
                    sides = []
                    for home in (ROOT, Path(source)):
                        with mock.patch.dict(os.environ, PYTHONPATH=f"{home}{os.pathsep}{home / 'utils'}"):
                            words = our_command(work, title)
                            starts = work.learning_starts_of(title)
                            sides.append(Contender(words, starts, work.warm_up_steps, cleanup))
                    for side in (sides + sides[::-1]) * round(seconds * work.time_factor / TURN_SECONDS / 2):
                        side.take_turn(TURN_SECONDS)
                    now, then = (side.measure()[0] for side in sides)
                ratio = f"**{now.mean() / then.mean():.2f}** ({(now / then).min():.2f} to {(now / then).max():.2f})"
                print(f"| {title} | {now.mean():,.0f} | {then.mean():,.0f} | {ratio} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
