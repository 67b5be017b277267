import json
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import probes
import pytest
import torch
from support import (
    charts,
    edited,
    flags,
    needs_wandb,
    on_probe,
    python,
    sampled,
    steps_of,
    steps_together,
    train,
)

import solorl
from algos import dqn, ppo
from solorl.integrations import wandb


@sampled()
def test_episodes_that_end_together_each_get_a_point(script):
    probes.STEPS.clear()
    eight = {"num_envs": 8, "population_size": 8, "num_directions": 4}
    run_dir = train(script, **on_probe(script, "Clock", length=4), **eight, eval_episodes=0).run_dir
    points = charts(run_dir)
    expected_steps = [end - 8 + i + 1 for end in range(32, 257, 32) for i in range(8)]
    assert points["charts/episodic_return"] == [(step, 40.0) for step in expected_steps]
    assert points["charts/episodic_length"] == [(step, 4.0) for step in expected_steps]
    assert expected_steps[-1] == points["charts/SPS"][-1][0] == probes.STEPS["Clock"]


@pytest.mark.thorough
@sampled(steps_together)
@pytest.mark.parametrize("num_envs", [1, 3, 7])
def test_budget_and_evaluations_count_steps_over_all_environments(script, num_envs):
    run_dir = train(
        script, num_envs=num_envs, num_steps=4, total_timesteps=250, eval_interval=100, population_size=1
    ).run_dir
    steps = steps_of(charts(run_dir)["eval/episodic_return"])
    assert all(due <= step < due + 4 * num_envs for step, due in zip(steps, [100, 200, 250], strict=True))


def test_losses_are_averaged_over_the_interval():
    changed_in_place = torch.zeros(())
    with solorl.Run(args := dqn.Args(num_envs=1, total_timesteps=2500, eval_episodes=0), script=dqn.SCRIPT) as run:
        run.keep(dqn.Policy(run.envs.spaces, args))
        run.envs.reset()
        while run.unfinished():
            run.envs.step(torch.zeros(1, 1, dtype=torch.int64))
            run.log({"losses/tensor": changed_in_place.fill_(run.step), "losses/float": run.step})
    points = charts(run.result.run_dir)
    assert points["losses/tensor"] == points["losses/float"] == [(1000, 500.5), (2000, 1500.5), (2500, 2250.5)]


def wandb_history(run_dir):
    from wandb.proto.wandb_internal_pb2 import Record

    (log,) = Path(run_dir).glob("wandb/offline-run-*/*.wandb")
    data, position, payload = log.read_bytes(), 7, b""
    while position < len(data):  # LevelDB's log format: pieces with 7-byte headers, in 32 KiB blocks
        if -position % 32768 in range(1, 7):
            position += -position % 32768
            continue
        length, piece = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        payload += data[position + 7 : position + 7 + length]
        position += 7 + length
        if piece in (1, 4):
            if items := Record.FromString(payload).history.item:
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            payload = b""


@pytest.mark.thorough
@needs_wandb
def test_wandb_gets_the_points_and_the_video_beside_the_callers_own_run():
    mine = "import wandb, solorl, algos.ppo as s; mine = wandb.init(); solorl.main(s.train, s.Args)"
    mine += "; assert wandb.run is mine and not mine.summary.keys(); mine.log({'a': 1})"
    python("-c", mine, *flags(ppo, run_dir="run", track=True, capture_video=True))
    history = list(wandb_history("run"))
    assert len(list(Path("run/wandb").glob("offline-run-*/files/media/videos/eval/*.mp4"))) == 1
    points = charts("run")
    assert {"charts/episodic_return", "losses/value_loss", "eval/episodic_return"} <= points.keys()
    for tag, series in points.items():
        assert [(row["global_step"], pytest.approx(row[tag], rel=1e-5)) for row in history if tag in row] == series


def test_wandb_gets_means_where_points_come_faster_than_it_advises(monkeypatch):
    rows, clock = [], SimpleNamespace(monotonic=lambda: step / 100)
    step = 0
    monkeypatch.setattr(wandb, "time", clock)
    tracker = wandb.Tracker(None, SimpleNamespace(log=rows.append, define_metric=lambda *_, **__: None))
    for step in range(1, 6001):
        tracker.add("", step, {"return": step} | ({"eval/return": 1} if step == 3333 else {}))
    tracker.flush()
    ends = [row["global_step"] for row in rows]
    assert 800 < len(rows) < 1000 and ends[-1] == 6000
    assert [row["return"] for row in rows] == [(before + 1 + end) / 2 for before, end in pairwise([0, *ends])]
    assert [row["global_step"] for row in rows if "eval/return" in row] == [3333]


@needs_wandb
def test_wandb_that_cannot_start_leaves_no_folder(monkeypatch):
    import wandb

    def refuse(**_):
        raise wandb.errors.UsageError("No API key.")

    monkeypatch.setattr(wandb, "init", refuse)
    with pytest.raises(solorl.UserError, match="wandb login"):
        train(ppo, track=True, run_dir="run")
    assert not Path("run").exists()


@pytest.mark.thorough
@needs_wandb
def test_wandb_gets_histograms_and_a_phase_along_its_own_axis():
    more = "for n in run.updates('warm', 3): run.log({'mine': n})\n        run.histogram('spread', torch.arange(9))\n"
    script = edited(ppo, "obs = envs.reset()", more + "        obs = envs.reset()", "mine.py")
    python("mine.py", *flags(script, run_dir="run", track=True))
    history = list(wandb_history("run"))
    assert [(row["warm/update"], row["warm/mine"]) for row in history if "warm/mine" in row] == [(1, 1), (2, 2), (3, 3)]
    assert [row["global_step"] for row in history if "spread" in row] == [256]
