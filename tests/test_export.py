"""ONNX export, --keep-models and --init-from."""

import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from support import (
    SCRIPTS,
    by_path,
    command,
    edited,
    every_script,
    flags,
    load,
    name_of,
    on_probe,
    sampled,
    script_command,
    sees_pixels,
    train,
)

import evals
import solorl
from algos import c51, dqn, mappo, pbt_ppo, ppo, ppo_continuous, ppo_lstm, td3
from evals import export, onnx_files
from solorl.evaluation import Arena
from solorl.schema import Reader, schema_of
from solorl.seeding import Stream, derive_seed


def check_export(script, **settings):
    """Play with the evaluator's player, and ask onnxruntime at each step, in batches of 1 and of 5."""
    run_dir = train(script, **settings, eval_episodes=0, eval_simulations=0).run_dir
    onnx_files.export(run_dir, "policy.onnx")
    session, env = onnxruntime.InferenceSession("policy.onnx"), evals.make_env(run_dir)
    inputs, policy, actions = {entry.name: entry for entry in session.get_inputs()}, evals.load_policy(run_dir), []
    for seed, batch in enumerate((1, 5, 1, 5)):
        (obs, info), player, ended = env.reset(seed=seed), solorl.Player(policy, env), False
        state = [np.zeros((batch, *inputs["state"].shape[1:]), np.float32)] if "state" in inputs else []
        while not ended:
            rows = by_path(Reader(schema_of(env), env=env)(obs, info))
            feed = {name: np.stack([row] * batch) for name, row in rows.items() if name in inputs}
            action, *state = session.run(None, feed | dict(zip(["state"], state, strict=False)))
            actions.append((action[-1], expected := player(obs, info)))
            assert action.shape == (batch, *env.action_space.shape) and action.dtype.kind == expected.dtype.kind
            obs, _, terminated, truncated, info = env.step(expected)
            ended = terminated or truncated
    return np.array(actions).swapaxes(0, 1), list(inputs)


@pytest.mark.thorough
@every_script
def test_onnxruntime_gives_the_evaluators_actions(script):
    (found, expected), names = check_export(script)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert names == ["obs"] + ["state"] * script.SCRIPT.memory + ["mask"] * (script is mappo)
    assert str(Path(script.__file__).parent).encode() not in Path("policy.onnx").read_bytes()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (ppo, on_probe(ppo, "Cue", "multi_discrete", observations="near_1000")),
        (ppo_continuous, on_probe(ppo, "Cue", "matrix")),
        (ppo_continuous, on_probe(ppo, "Cue", "integer_box")),
        (dqn, {"env_id": "Taxi-v4"}),
        (ppo_lstm, {"env_id": "Taxi-v4"}),
        (ppo_lstm, {"env_id": "Pendulum-v1"}),
    ],
)
def test_exported_actions_are_in_the_environments_own_form(script, settings):
    np.testing.assert_allclose(*check_export(script, **settings)[0], atol=1e-4)


@pytest.mark.thorough
def test_each_agents_exported_action_is_in_its_own_range():
    (found, expected), _ = check_export(mappo, env_id="team_probes:Mixed-v0")
    np.testing.assert_allclose(found, expected + np.array([[0, 0], [0, 0], [5, -1], [0, 0]]), atol=1e-4)


def test_export_never_writes_over_the_model(capsys):
    train(ppo, run_dir="run", total_timesteps=1, eval_episodes=0)
    assert command(export.main, "--model-path", "run", "--output", "run/model.pt") == 2
    assert "must end in .onnx" in capsys.readouterr().err


def test_each_evaluations_model_is_kept_and_the_best_outlasts_a_resume(monkeypatch):
    means, played, summary = iter([1, 5, 2, 3, 4, 0]), [], Arena.summary

    def with_those_means(arena, *given):
        result = summary(arena, *given)
        if arena.stream != Stream.VALIDATION:
            return result
        played.append(result)
        return replace(result, mean=next(means))

    monkeypatch.setattr(Arena, "summary", with_those_means)
    monkeypatch.setattr("solorl.evaluation.derive_seed", lambda seed, _, *k: derive_seed(seed, Stream.EVALUATION, *k))
    train(ppo_continuous, keep_models=True, eval_interval=64, run_dir="run")
    ppo_continuous.train(ppo_continuous.Args(resume="run", total_timesteps=384))
    assert [evals.evaluate(f"run/models/step-{64 * n}.pt", eval_episodes=2) for n in range(1, 7)] == played
    assert evals.evaluate("run/models/best.pt", eval_episodes=2) == played[1] != played[-1]


@sampled()
def test_new_run_starts_from_a_trained_policy(script, monkeypatch):
    trained, at_start, unfinished = train(script, keep_models=True, run_dir="old").policy, [], solorl.Run.unfinished

    def noting(run):
        at_start.append(deepcopy(run._kept["policy"].state_dict()))
        return unfinished(run)

    monkeypatch.setattr(solorl.Run, "unfinished", noting)
    train(script, init_from="old/models/best.pt", seed=2, total_timesteps=1, eval_episodes=0, run_dir="new")
    weights = {name: tensor for name, tensor in trained.state_dict().items() if "reward_normalizer" not in name}
    torch.testing.assert_close({name: at_start[0].pop(name) for name in weights}, weights, rtol=0, atol=0)
    assert not at_start[0].get("reward_normalizer.count")  # the new run's rewards may be in other units
    assert json.loads(Path("new/config.json").read_text())["args"]["init_from"] == "old/models/best.pt"


@pytest.mark.thorough
@pytest.mark.parametrize(("script", "part"), [(dqn, "target"), (td3, "target_policy"), (pbt_ppo, "population")])
def test_targets_and_members_start_from_it_too_and_a_resume_does_not_go_back(script, part):
    weights = list(train(script, run_dir="old").policy.named_parameters())
    still = {"learning_rate_range": (1e-12, 1e-12), "total_timesteps": 1}
    train(script, init_from="old", seed=2, run_dir="new", **still)
    for name, tensor in weights:
        found = load("new/checkpoint.pt")["parts"][part][name]
        torch.testing.assert_close(found, tensor.expand_as(found), atol=1e-7, rtol=0)
    Path("old/model.pt").unlink()
    script.train(script.Args(resume="new", total_timesteps=128))
    assert load("new/model.pt")["step"] >= 128


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_size": 8}, "do not fit"),
        ({"activation": "relu"}, "other outputs"),
        ({"env_id": "Acrobot-v1"}, "needs obs"),
    ],
)
def test_model_that_does_not_fit_is_refused(settings, message, capsys):
    train(ppo, run_dir="old")
    assert script_command(ppo, *flags(ppo, **settings, init_from="old", run_dir="new")) == 2
    assert message in capsys.readouterr().err and not Path("new").exists()


def test_model_without_normalisation_goes_on_without_it():
    old, obs = train(ppo, norm_obs=False, run_dir="old").policy, torch.ones(1, 4)
    assert torch.equal(train(ppo, init_from="old", learning_rate=0).policy(obs), old(obs))


def test_support_is_the_models_and_cannot_be_changed():
    train(c51, v_min=0, v_max=10, n_atoms=11, run_dir="old")
    stored = load(train(c51, init_from="old").run_dir / "model.pt")["args"]
    assert (stored["v_min"], stored["v_max"], stored["n_atoms"]) == (0, 10, 11)
    with pytest.raises(solorl.UserError, match="valid only with --v-max 10"):
        train(c51, init_from="old", v_max=20)


def test_a_copy_can_start_from_the_original():
    old = train(ppo, run_dir="old").policy
    new = train(edited(ppo, "mse_loss", "huber_loss", "my_ppo.py"), init_from="old", learning_rate=0).policy
    torch.testing.assert_close(list(new.parameters()), list(old.parameters()), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("script", [s for s in SCRIPTS if sees_pixels(s) or name_of(s) == "pqn"], ids=name_of)
def test_exported_action_follows_the_observation(script):
    """After a small run on CartPole, these take one action whatever they see."""
    settings = on_probe(script, "Cue") | {"total_timesteps": 1280, "learning_rate": 1e-3, "v_min": -1, "v_max": 2}
    (found, expected), _ = check_export(script, **settings)
    assert found.tolist() == expected.tolist() and set(expected) == {0, 1}
