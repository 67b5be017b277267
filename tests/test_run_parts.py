"""The parts behind a Run, each on its own."""

from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import ANY_SCRIPT, charts, load, make_envs, needs_envpool

import solorl
from algos import ppo
from solorl.budget import Clock
from solorl.envs.backend import BackendRequest
from solorl.envs.make import EnvConfig
from solorl.envs.start import start_envs
from solorl.envs.stats import EpisodeStatistics
from solorl.provenance import Code
from solorl.system import Signals


@pytest.mark.parametrize("stride", [1, 3, 7, 25])
def test_clock_misses_nothing_and_repeats_nothing_at_any_stride(stride):
    clock, due, passed = Clock(525), [], 0
    while not clock.is_spent:
        clock.begin_pass()
        clock.now += stride
        due += clock.due(after=25, every=10, times=2)
        passed += clock.has_passed(50)
    assert (due, passed, clock.now) == (list(range(1, 101)), 10, 525) and not clock.has_passed(0)


def test_clock_counts_seconds_from_its_mark(monkeypatch):
    monkeypatch.setattr("solorl.budget.time", SimpleNamespace(monotonic=iter([0, 59, 60, 61, 120]).__next__))
    clock = Clock(10)
    assert not clock.has_run_for(0)
    clock.now += 1
    assert [clock.has_run_for(60), clock.has_run_for(60), clock.mark_saved(), clock.has_run_for(60)] == [0, 1, None, 0]


def test_environments_need_no_run():
    args = solorl.Args(num_envs=2, max_episode_steps=3)
    request = BackendRequest(args, config := EnvConfig.of(args), config.example())
    with closing(start_envs(request, ppo.SCRIPT, config, range(2), Clock(100), Signals())[0]) as envs:
        envs.reset()
        for _ in range(3):
            envs.step(torch.zeros(2, 1, dtype=torch.int64))
    episodes = [(episode.step, episode.metrics["charts/episodic_return"]) for episode in envs.stats.take_episodes()]
    assert episodes == [(5, 3), (6, 3)] and not list(Path().iterdir())


def test_files_of_a_kept_part_are_saved_with_it():
    notes = SimpleNamespace(state_dict=dict, files=lambda: {"notes.txt": b"mine"})
    with solorl.Run(solorl.Args(run_dir="run", eval_episodes=0, save_model=False), script=ANY_SCRIPT) as run:
        run.keep(torch.nn.Identity(), weights=torch.ones(2), notes=notes)
        for _ in run.updates("offline", 7):
            run.log({"losses/mine": 0.5})
    assert charts("run/phases/offline")["losses/mine"][-1] == (7, 0.5) and Path("run/notes.txt").read_text() == "mine"
    assert load("run/checkpoint.pt")["parts"]["weights"].tolist() == [1, 1]


@pytest.mark.parametrize(("copies", "single_points"), [(20, 3000), (30, 1980)])
def test_past_a_rate_of_episodes_each_point_is_the_mean_of_a_hundred(copies, single_points, capsys):
    returns = np.random.default_rng(0).normal(size=(150, copies))
    args = solorl.Args(num_envs=copies, log_info=("twice",))
    stats = EpisodeStatistics(BackendRequest(args, EnvConfig.of(args), None), range(copies), Clock(10_000))
    for reward in returns:
        stats.add(stats.advance_clock(copies), None, reward, np.arange(copies), [{"twice": 2 * r} for r in reward])
    points = [(episode.step, episode.metrics) for episode in stats.take_episodes()]
    steps = [*range(1, single_points + 1), *range(single_points + 100, returns.size + 1, 100)]
    means = [group.mean() for group in np.split(returns.ravel(), steps)[:-1]]
    assert [step for step, _ in points] == steps
    assert [point["charts/episodic_return"] for _, point in points] == pytest.approx(means)
    assert [point["info/twice"] / 2 for _, point in points] == pytest.approx(means)
    assert [point.get("charts/episodes_per_point", 1) for _, point in points] == np.diff([0, *steps]).tolist()
    assert capsys.readouterr().err.count("the mean of 100 episodes") == (copies == 30)


FILES = {
    "work/train.py": "import os, near\nfrom pack.inner import thing\ndef later():\n    import lazy",
    "work/near.py": "import far, train",
    "work/far.py": "this is no Python",
    "work/lazy.py": "",
    "work/unused.py": "",
    "work/pack/__init__.py": "",
    "work/pack/inner.py": "from . import sibling\nfrom .deep.end import x",
    "work/pack/sibling.py": "",
    "work/pack/deep/end.py": "",
}


def test_code_holds_the_modules_beside_the_script_that_it_imports():
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    imported = {name.removeprefix("work/") for name in FILES} - {"train.py", "unused.py"}
    assert Code.at(Path("work/train.py")).helpers.keys() == imported
    assert Code.at(Path("work/pack/inner.py"), "pack.inner").helpers.keys() == {
        "pack/__init__.py",
        "pack/sibling.py",
        "pack/deep/end.py",
    }


@pytest.mark.parametrize(
    ("args_type", "env_id", "name"),
    [(solorl.Args, "probes:Clock-v0", "length"), (solorl.PixelArgs, "pixel_probes:DrawnClock-v0", "length")],
)
def test_attribute_is_set_on_the_environment_itself_and_not_on_a_wrapper(args_type, env_id, name):
    with make_envs(args_type, env_id=env_id, env_kwargs={"actions": "discrete"}, num_envs=2) as envs:
        envs.reset()
        envs.set_attr(name, 1)
        assert envs.step(torch.zeros(2, 1, dtype=torch.int64)).terminated.all()
        assert envs.call("place", 1) == [1, 1]
        with pytest.raises(solorl.UserError, match="no method or attribute 'lenght'"):
            envs.set_attr("lenght", 1)


def test_teams_attribute_is_reached():
    with make_envs(solorl.TeamArgs, env_id="team_probes", num_envs=1) as envs:
        envs.reset()
        envs.set_attr("time", 7)
        assert envs.step(torch.zeros(1, 4, 1)).obs[0, 0, 0] == 8


@needs_envpool
def test_backend_without_python_environments_says_so():
    with pytest.raises(solorl.UserError, match="calls_envs=True"), make_envs(env_backend="envpool") as envs:
        envs.call("gravity")


@pytest.mark.parametrize("names", [["a", "a"], ["../a"]])
def test_phase_needs_a_name_of_its_own(names):
    with (
        pytest.raises(solorl.UserError, match="a name of one word"),
        solorl.Run(solorl.Args(), script=ppo.SCRIPT) as run,
    ):
        run.keep(torch.nn.Linear(1, 1).requires_grad_(False))
        for name in names:
            list(run.updates(name, 0))
