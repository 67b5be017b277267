"""Each of the manual's examples runs as it is written, and learns."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from support import ROOT, charts, python, wait_for

pytestmark = pytest.mark.thorough


def block(title, language):
    section = (ROOT / "docs/examples.md").read_text("utf-8").split(f"## {title}")[1].split("\n## ")[0]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def evaluation_after(title, run):
    code = block(title, "python")
    Path(code.split()[1]).write_text(code)
    for line in block(title, "bash").splitlines():
        python(*shlex.split(line)[1:])
    return json.loads(Path("runs", run, "eval.json").read_bytes())


@pytest.mark.parametrize("trend_lasts", [True, False])
def test_prices_are_scored_on_the_held_out_period(trend_lasts):
    days = np.arange(800)
    changes = np.where(trend_lasts | (days < 600), np.where(days // 10 % 2, 1, -1), np.where(days % 2, 1, -1))
    rows = "".join(f"2024-{day},{close}\r\n" for day, close in enumerate(np.exp(changes.cumsum() / 100)))
    Path("prices.csv").write_bytes(f"date,close\r\n{rows}".encode("utf-8-sig"))
    held_out = evaluation_after("A table of prices", "market")["mean"]
    # Following the trend earns 12 in a month, and loses where each day undoes the last.
    assert fmean(value for _, value in charts("runs/market")["charts/episodic_return"][-50:]) > 9
    assert held_out > 11 if trend_lasts else held_out < 3


@pytest.mark.parametrize(("title", "run"), [("A camera", "camera"), ("A goal task", "switches")])
def test_task_is_solved(title, run):
    assert fmean(evaluation_after(title, run)["infos"]["is_success"]) > 0.95


def test_board_game_is_won():
    assert fmean(evaluation_after("A board game", "nim")["infos"]["win"]) > 0.9


def test_demonstrations_reach_the_top():
    assert evaluation_after("From demonstrations", "car")["mean"] > -180  # -200 is never
    assert json.loads(Path("runs/clone/eval.json").read_bytes())["mean"] > -130


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash and SIGTERM")
def test_cluster_job_goes_on_after_pre_emption():
    Path("job.sh").write_text(block("A cluster job", "bash"))
    env = os.environ | {"SLURM_ARRAY_TASK_ID": "3", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    folder = Path("runs/cluster/seed-3")
    with subprocess.Popen(["bash", "job.sh"], env=env) as job:
        wait_for(lambda: any(folder.glob("events*")), job)
        job.terminate()
    assert job.returncode == 128 + signal.SIGTERM and not (folder / "eval.json").exists()
    subprocess.run(["bash", "job.sh"], env=env, check=True)
    config = json.loads((folder / "config.json").read_bytes())
    assert (config["args"]["seed"], len(config["resumes"])) == (3, 1)
    # The moment of the signal decides the run's path. Random play gets 22.
    assert json.loads((folder / "eval.json").read_bytes())["mean"] > 100
