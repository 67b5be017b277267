"""Stepping in two halves, so that a script can update while the environments simulate."""

import json
import multiprocessing

import pytest
import torch
from support import ANY_SCRIPT, ASYNC, make_envs, needs_envpool, on_probe, same_weights, tensors_of, train

import solorl
from algos import flash_sac, mappo, sac
from solorl.threads import torch_threads

BACKENDS = ["sync", ASYNC, pytest.param("envpool", marks=needs_envpool)]
PUSH = torch.ones(3, 1, dtype=torch.int64)


def in_halves(envs, action):
    envs.send(action := action.clone())
    action.zero_()  # what was sent is not the script's to change any more
    return envs.receive()


def played(step, *args_type, action=PUSH, **settings):
    with make_envs(*args_type, num_envs=3, env_workers=2, **settings) as envs:
        obs = envs.reset()
        record = solorl.stack([step(envs, action).transition(obs, action) for _ in range(25)])
        envs.send(action)  # a run may end with a step under way
    return tensors_of(record)


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_halves_make_the_same_step(backend):
    whole, halves = (played(step, env_backend=backend) for step in (solorl.Envs.step, in_halves))
    torch.testing.assert_close(whole, halves, rtol=0, atol=0)
    assert whole["terminated"].any() and not multiprocessing.active_children()


def test_teams_step_in_halves_too():
    settings = {"env_id": "team_probes:SoloCartPole-v0", "action": PUSH[:, None].float()}
    whole, halves = (played(step, mappo.Args, **settings) for step in (solorl.Envs.step, in_halves))
    torch.testing.assert_close(whole, halves, rtol=0, atol=0)
    assert "state" in halves


@pytest.mark.parametrize(
    "misuse", [lambda e: e.step(PUSH), lambda e: e.send(PUSH), lambda e: e.reset(), lambda e: e.call("spec")]
)
def test_nothing_comes_between_the_halves(misuse):
    with make_envs(num_envs=3, env_backend="sync") as envs:
        envs.reset()
        with pytest.raises(RuntimeError, match="send before"):
            envs.receive()
        envs.send(PUSH)
        with pytest.raises(RuntimeError, match="under way"):
            misuse(envs)
        assert envs.receive().reward.tolist() == [1, 1, 1]


@pytest.mark.thorough
def test_overlap_changes_no_result():
    for backend in ("sync", "async"):
        train(flash_sac, env_backend=backend, env_workers=2, run_dir=backend)
    assert same_weights("sync", "async")


def test_environment_that_uses_the_global_generators_repeats():
    for name in "ab":
        train(flash_sac, **on_probe(flash_sac, "Dice"), run_dir=name)
    assert same_weights("a", "b")


@needs_envpool
@pytest.mark.parametrize(
    ("script", "backend", "threads"), [(flash_sac, "envpool", 2), (flash_sac, "sync", 4), (sac, "envpool", 4)]
)
def test_torch_leaves_cores_to_environments_that_work_meanwhile(script, backend, threads, monkeypatch):
    for module in ("run", "envs.backend"):
        monkeypatch.setattr(f"solorl.{module}.usable_cores", lambda: 4)
    settings = {"env_id": "MountainCarContinuous-v0", "env_backend": backend, "total_timesteps": 4, "eval_episodes": 0}
    with torch_threads(4):
        run_dir = train(script, **settings, hidden_size=512, critic_hidden_size=512).run_dir
    assert json.loads((run_dir / "config.json").read_bytes())["torch_threads"] == threads


def test_updates_are_due_from_when_their_step_is_sent():
    due = []
    with solorl.Run(
        solorl.Args(num_envs=3, total_timesteps=9, eval_episodes=0, save_model=False), script=ANY_SCRIPT
    ) as run:
        run.keep(torch.nn.Identity())
        run.envs.reset()
        while run.unfinished():
            run.envs.send(PUSH)
            due.append(list(run.new_updates(2, 2)))
            run.envs.receive()
            assert list(run.new_steps) == [run.step - 2, run.step - 1, run.step]
    assert due == [[], [1, 2], [3]]
