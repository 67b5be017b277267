"""Saved runs keep opening. When one of these fails, write a migration: a released fixture is never changed."""

import json
import shutil
from pathlib import Path

import optuna
import pytest
import torch
from make_fixtures import DATA, FIXTURES, TUNE, TUNED, actions_of
from support import ALL_SCRIPTS, load, name_of, script_command, solorl_command, train

import evals
import solorl
from evals.scripts import import_script
from solorl import formats
from solorl.migrations import implied_flags

BY_NAME = {name_of(script): script for script in ALL_SCRIPTS}

REPLACED = ("scale_rewards", "scale_bonus")  # running scales that a migration maps, or that nothing needs now


def saved(name):
    folders = sorted(path.parent for path in FIXTURES.glob(f"*/*/{name}"))
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: f"{folder.parent.name}-{folder.name}")


def test_this_format_has_a_fixture_of_everything():
    assert {path.name for path in (FIXTURES / f"format-{formats.FORMAT_VERSION}").iterdir()} == {*BY_NAME, "study"}


@saved("model.pt")
def test_model_gives_its_actions(folder):
    obs = formats.load(folder / "model.pt", "model")["fingerprint"]["obs"]
    actions = actions_of(evals.load_policy(folder), obs.shape[1:], obs.dtype)
    expected = json.loads((folder / "actions.json").read_bytes())
    torch.testing.assert_close(torch.tensor(actions), torch.tensor(expected), atol=1e-4, rtol=1e-4)


@saved("model.pt")
def test_model_replays_to_its_returns(folder):
    expected, env_id = json.loads((folder / "returns.json").read_bytes()), load(folder / "model.pt")["env"]["env_id"]
    found = evals.evaluate(folder, eval_episodes=3, env_id=env_id if ":" in env_id else None)
    assert found.lengths == expected["lengths"] and found.returns == pytest.approx(expected["returns"], rel=1e-4)


def numbers(state, earlier):
    """Those that `earlier` has too. In replay, a resume counts steps anew and marks the newest as cut off."""
    if isinstance(state, str):
        state = tuple(state.encode())
    if not isinstance(state, dict | list):
        return torch.as_tensor(state, dtype=torch.float64).flatten()
    if isinstance(state, list):
        parts = [numbers(part, earlier[min(i, len(earlier) - 1)]) for i, part in enumerate(state)]
    elif all(isinstance(key, int) for key in earlier):  # the numbers of steps
        parts = [numbers(*pair) for pair in zip(state.values(), earlier.values(), strict=True)]
    else:
        state = state | {str(key).replace("lstm.rnn.", "lstm."): part for key, part in state.items()}  # format 1's name
        parts = [numbers(state[key], earlier[key]) for key in earlier if key not in ("added", "truncated")]
    return torch.cat([torch.zeros(0), *parts])


@saved("checkpoint.pt")
def test_checkpoint_opens_whole_and_trains_on(folder, monkeypatch):
    script, checkpoint = BY_NAME[folder.name], shutil.copytree(folder, Path("run")) / "checkpoint.pt"
    before = formats.load(checkpoint, "checkpoint")
    budget = "total_updates" if issubclass(script.Args, solorl.OfflineArgs) else "total_timesteps"
    if (own := Path("run/script.py")).exists():  # its state has no place in today's script
        shutil.copytree(DATA, DATA.name)
        with pytest.raises(solorl.UserError, match=r"python run.script\.py --resume run"):
            script.train(script.Args(resume="run", **{budget: 512}))
        script = import_script(own)
    shutil.copytree(DATA, DATA.name, dirs_exist_ok=True)
    with monkeypatch.context() as patch:  # open it, take no step, and save
        unfinished = solorl.Run.unfinished
        patch.setattr(solorl.Run, "unfinished", lambda run: unfinished(run) and False)
        script.train(script.Args(resume="run", eval_episodes=0, eval_interval=0, **{budget: 512}))
    before, after = before["parts"], formats.load(checkpoint, "checkpoint")["parts"]
    assert all(name in REPLACED or not before[name] for name in before.keys() - after.keys())
    before = {name: part for name, part in before.items() if name in after}
    assert torch.equal(numbers(after, before), numbers(before, before))
    script.train(script.Args(resume="run"))
    assert formats.load(checkpoint, "checkpoint")["step"] >= 512


def test_critic_of_format_2_keeps_the_units_that_it_learned():
    parts = formats.load(FIXTURES / "format-2/ppo/checkpoint.pt", "checkpoint")["parts"]
    old = parts["scale_rewards"]
    scale = old["returns.std"].maximum(old["returns.mean"].abs() / 10)
    (normalizer := solorl.RewardNormalizer(0.99)).load_state_dict(parts["reward_normalizer"])
    step = solorl.Transition(None, None, torch.ones(1), None, torch.tensor([False]), None)
    assert normalizer(step).item() == pytest.approx(1 / scale.item(), rel=0.02)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format-*/*/config.json")), ids=lambda path: path.parent.name)
def test_stored_run_gains_only_flags_that_its_script_has(path):
    config = json.loads(path.read_bytes())
    assert implied_flags(config).keys() <= BY_NAME[config["algorithm"]].Args.__dataclass_fields__.keys()


def test_run_from_before_a_flag_is_started_from_and_repeated_as_it_was():
    folder, sizes = FIXTURES / "format-1/crossq", {"hidden_size": 8, "critic_hidden_size": 8}
    train(BY_NAME["crossq"], init_from=str(folder), **sizes, run_dir="started")
    assert script_command(BY_NAME["crossq"], "--config", folder / "config.json", "--run-dir", "again") == 0
    assert [load(f"{name}/model.pt")["args"]["norm_obs"] for name in ("started", "again")] == [False, False]


def test_program_resumes_its_run_whose_tuples_were_stored_as_lists():
    config = json.loads((path := shutil.copytree(FIXTURES / "format-1/ppo", Path("run")) / "config.json").read_bytes())
    config["args"]["reset_options"] = {"corner": [1, 2], "prices": {"0": 1}}
    path.write_text(json.dumps(config))
    options = {"corner": (1, 2), "prices": {0: 1}}
    BY_NAME["ppo"].train(BY_NAME["ppo"].Args(resume="run", reset_options=options, total_timesteps=320))
    assert load("run/model.pt")["step"] == 320


@pytest.mark.thorough
@saved("study.db")
def test_study_opens_and_goes_on(folder):
    def results():
        trials = optuna.load_study(study_name="solorl", storage="sqlite:///out/study.db").trials
        return [(trial.params, trial.value) for trial in trials]

    shutil.copytree(folder, "out")
    before = results()
    assert solorl_command(*TUNE.split(), "--trials", 3, *TUNED.split()) == 0
    assert len(before) == 2 and results()[:-1] == before
