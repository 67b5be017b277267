"""Time `solorl report` on made-up runs, each with an episode's return and length at every point.

python benchmarks/report_speed.py
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import tyro

from solorl.formats import KEYS, save
from solorl.logger import EventWriter


def main(runs: int = 100, points: int = 100_000) -> None:
    """The runs are 5 variants on 4 environments, and share one event file's contents."""
    with tempfile.TemporaryDirectory() as name:
        root, generator = Path(name), np.random.default_rng(0)
        with closing(EventWriter(root, 0)) as charts:
            for step, value in enumerate(generator.normal(size=points).cumsum().tolist()):
                charts.add(10 * step, {"charts/episodic_return": value, "charts/episodic_length": 10})
        (events,) = root.iterdir()
        for i in range(runs):
            (folder := root / "runs" / str(i)).mkdir(parents=True)
            shutil.copy(events, folder)
            args = {"env_id": f"Env{i % 4}-v0", "gamma": i % 5, "seed": i // 20, "eval_episodes": 1}
            config = dict.fromkeys(KEYS["config"], "made up") | {"args": args, "modules_sha256": {}}
            save(folder / "config.json", "config", config)
            (folder / "eval.json").write_text(json.dumps({"mean": generator.normal()}))
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "solorl", "report", "runs", "--out", "out"], cwd=root, check=True)
        print(f"{runs} runs of {points:,} points: {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    tyro.cli(main)
