import os
import re
from pathlib import Path

import pytest
import torch
from support import command, edited, evals_command, load, on_probe, sampled, train

import evals
import solorl
from algos import c51, crossq, ddpg, dqn, ppo, ppo_continuous, pqn, sac, td3
from evals import cli, dqn_eval, ppo_eval, sac_eval, td3_eval


def test_statistics():
    result = solorl.Evaluation.of("ppo", "Env-v0", [1.0, 2.0, 6.0], [1, 1, 1])
    assert (result.mean, result.std) == (3.0, pytest.approx(7**0.5))
    assert result.ci95 == pytest.approx([3 - 4.3027 * (7 / 3) ** 0.5, 3 + 4.3027 * (7 / 3) ** 0.5], abs=1e-3)
    assert solorl.Evaluation.of("ppo", "Env-v0", [1.0], [5]).to_json() == (
        '{"format_version": 1, "algorithm": "ppo", "env_id": "Env-v0", "returns": [1.0], "lengths": [5], '
        '"mean": 1.0, "std": null, "ci95": null}'
    )


@pytest.mark.parametrize(("degrees", "tabulated"), [(1, 12.706), (9, 2.262), (100, 1.984), (10_000, 1.960)])
def test_student_quantile(degrees, tabulated):
    assert solorl.evaluation._student_quantile(degrees) == pytest.approx(tabulated, abs=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("script", "noise"),
    [
        (ppo, {"stochastic": True}),
        (ppo_continuous, {"stochastic": True}),
        (dqn, {"epsilon": 0.5}),
        *((script, {"stochastic": True}) for script in (sac, crossq, td3, ddpg)),
        *((script, {"epsilon": 0.5}) for script in (c51, pqn)),
    ],
)
def test_each_episode_has_its_own_seed(script, noise):
    run_dir = train(script, max_episode_steps=100).run_dir

    def returns(count, seed, **options):
        return evals.evaluate(run_dir, eval_episodes=count, seed=seed, **options).returns

    assert returns(3, 5) == returns(6, 5)[:3]
    assert returns(3, 5, **noise) == returns(6, 5, **noise)[:3]
    assert returns(6, 5) != returns(6, 5, **noise) != returns(6, 6, **noise)


@sampled()
def test_loaded_policy_plays_as_the_trained_one(script):
    result = train(script)
    env = evals.make_env(result.run_dir)
    random_state = torch.get_rng_state()
    policy = evals.load_policy(result.run_dir / "model.pt")
    assert torch.equal(torch.get_rng_state(), random_state)
    seen = env.reset(seed=0)
    action = solorl.Player(policy, env)(*seen)
    assert env.action_space.contains(action) and action == solorl.Player(result.policy, env)(*seen)
    torch.testing.assert_close(policy.state_dict(), result.policy.state_dict(), rtol=0, atol=0)


def test_stored_environment_flags_apply_until_overridden(capsys):
    run_dir = train(ppo, **on_probe(ppo, "Clock", length=3)).run_dir
    assert evals.evaluate(run_dir, eval_episodes=1).lengths == [3]
    assert evals.evaluate(run_dir, eval_episodes=1, max_episode_steps=2).lengths == [2]
    kwargs = '{"actions": "discrete", "length": 5}'
    assert evals_command("--model-path", run_dir, "--eval-episodes", 1, "--env-kwargs", kwargs) == 0
    assert capsys.readouterr().out.endswith("in 1 episode: 50.00\nMean length: 5. Terminated: 100%\n")


@pytest.mark.thorough
def test_endless_episode_is_cut_off_with_a_note(capsys):
    assert train(ppo, **on_probe(ppo, "Clock"), eval_episodes=1).evaluation.lengths == [10_000]
    assert "cut off at 10,000 steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "name", "message"),
    [
        ("Sequential(*layers)", "Sequential(nn.Identity(), *layers)", "ppo_continuous.py", "weights do not fit"),
        ("if stochastic else mean)", "if stochastic else -mean)", "ppo_continuous.py", "other outputs"),
        ("+ args.vf_coef", "+ 2 * args.vf_coef", "my_ppo.py", "my_ppo.py, which is not one of solorl's"),
    ],
)
def test_model_of_an_edited_copy_needs_its_script(old, new, name, message):
    result = train(edited(ppo_continuous, old, new, name))
    with pytest.raises(solorl.UserError, match=message):
        evals.load_policy(result.run_dir)
    assert evals.evaluate(result.run_dir, script=result.run_dir / "script.py", eval_episodes=2) == result.evaluation


def test_copy_that_gives_the_same_outputs_loads_with_a_note(capsys):
    result = train(edited(ppo, "+ args.vf_coef", "+ 2 * args.vf_coef", "ppo.py"))
    assert evals.evaluate(result.run_dir, eval_episodes=2) == result.evaluation
    assert "an edited copy trained" in capsys.readouterr().err


def test_settings_that_carry_over_to_another_environment_are_noted(capsys):
    evals.evaluate(train(ppo).run_dir, env_id="CartPole-v1", eval_episodes=1)
    assert "--max-episode-steps 20 carries over" in capsys.readouterr().err


def test_rounding_is_not_taken_for_other_code():
    model = load(train(dqn).run_dir / "model.pt")
    model["fingerprint"]["outputs"] *= 1 + 1e-6
    model["fingerprint"]["actions"][0] ^= 1
    torch.save(model, "elsewhere.pt")
    assert isinstance(evals.load_policy("elsewhere.pt"), dqn.Policy)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


def rewritten(**changes):
    return lambda path: torch.save(load("run/model.pt") | changes, path)


BAD_MODELS = {
    "missing": (lambda path: None, "Cannot read"),
    "empty": (lambda path: path.touch(), "cut short"),
    "truncated": (lambda path: path.write_bytes(Path("run/model.pt").read_bytes()[:-100]), "cut short"),
    "text": (lambda path: path.write_text("version 1"), "not a solorl model"),
    "foreign": (lambda path: torch.save(torch.nn.Linear(1, 1).state_dict(), path), "another program"),
    "pickled_code": (rewritten(policy=Payload()), "not a solorl model"),
    "other_module": (rewritten(algorithm="..evals.__main__"), "not one of solorl's scripts"),
    **{
        f"odd_{key}": (rewritten(**{key: [1]}), "contents are malformed")
        for key in ("algorithm", "args", "env", "spaces", "policy", "fingerprint")
    },
    "newer": (rewritten(format_version=99), "format version 99.*Upgrade"),
    "checkpoint": (lambda path: Path("run/checkpoint.pt").rename(path), "is a checkpoint"),
    "folder": (lambda path: path.mkdir(), "no model.pt"),
}


@pytest.mark.parametrize("case", BAD_MODELS)
def test_bad_model_file(case, capsys):
    write, message = BAD_MODELS[case]
    train(ppo, run_dir="run", total_timesteps=1, eval_episodes=0)
    write(Path("bad.pt"))
    assert evals_command("--model-path", "bad.pt") == 2
    assert re.search(message, capsys.readouterr().err)
    assert not Path("code-ran").exists()


@pytest.mark.parametrize(
    ("module", "words", "message"),
    [
        (dqn_eval, [], "python -m evals.ppo_eval --model-path run"),
        (sac_eval, [], "python -m evals.ppo_eval --model-path run"),
        (td3_eval, [], "python -m evals.ppo_eval --model-path run"),
        (ppo_eval, ["--env-id", "Acrobot-v1"], "needs observations in Box(4) and actions in Discrete(2), but Acrobot"),
        (ppo_eval, ["--eval-episodes", "0"], "at least 1"),
        (ppo_eval, ["--script", "nowhere.py"], "takes a .py file"),
    ],
)
def test_bad_evaluation_flags(module, words, message, capsys):
    train(ppo, run_dir="run", total_timesteps=1, eval_episodes=0)
    family = module.__name__.removeprefix("evals.").removesuffix("_eval")
    assert command(lambda: cli.main(module.Flags, family), "--model-path", "run", *words) == 2
    assert message in capsys.readouterr().err


def test_spaces_of_one_size_with_other_meanings_do_not_match():
    run_dir = train(ppo, **on_probe(ppo, "Cue", observations="float64")).run_dir
    with pytest.raises(solorl.UserError, match=r"Box\(2\).*Discrete\(2, start=7\)"):
        evals.evaluate(run_dir, env_kwargs={"actions": "discrete", "observations": "discrete"})
