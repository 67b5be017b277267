"""Action masks: found in three places, never broken, and kept out of targets."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from support import (
    ONE_OF_EACH_KIND,
    SCRIPTS,
    charts,
    edited,
    flags,
    load,
    name_of,
    on_probe,
    plays_episodes,
    script_command,
    scripts_where,
    sees_pixels,
    slow_unless,
    train,
)
from test_probes import learn

import evals
import solorl
from algos import c51, dqn, ppo, ppo_continuous, ppo_lstm
from solorl.masks import MaskReader
from solorl.schema import Schema

with_masks = scripts_where(lambda script: script.SCRIPT.masks)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("script", "where"),
    [  # shared code finds the mask, so its other places matter for one script of each kind
        pytest.param(
            s, where, marks=slow_unless(where == "info" or name_of(s) in ONE_OF_EACH_KIND), id=f"{name_of(s)}-{where}"
        )
        for s in SCRIPTS
        if s.SCRIPT.masks
        for where in ("info", "obs", "method")
    ],
)
def test_learns_the_best_allowed_action_and_sends_no_other(script, where):
    """Locks raises on a forbidden action, in warm-up, training and evaluation alike."""
    if where == "method" and issubclass(script.Args, solorl.TeamArgs):
        pytest.skip("tests/test_teams.py has the method that a team gives")
    if where == "obs" and sees_pixels(script):
        pytest.skip("an image has no place for one")
    budget = {} if plays_episodes(script) else {"total_timesteps": 1280}
    run_dir = learn(script, **on_probe(script, "Locks", where=where), **budget).run_dir
    assert evals.evaluate(run_dir, eval_episodes=20).returns == [2] * 20
    noise = {"epsilon": 1.0} if script.SCRIPT.family == "dqn" else {"stochastic": True}
    assert evals.evaluate(run_dir, eval_episodes=20, **noise).lengths == [2] * 20


@with_masks
def test_the_probe_notices_when_masks_are_ignored(script):
    with pytest.raises(AssertionError, match="forbidden"):
        train(script, **on_probe(script, "Locks", where="info"), action_mask=False)


@scripts_where(lambda script: script.SCRIPT.masks and hasattr(script, "ppo_loss"))
def test_the_update_sees_the_masked_distribution(script):
    points = charts(train(script, **on_probe(script, "Locks", where="info"), learning_rate=0).run_dir)
    assert points["losses/approx_kl"][0][1] == pytest.approx(0, abs=1e-7)
    assert points["losses/entropy"][0][1] == pytest.approx(np.log(2), abs=0.01)  # two of four are allowed


@pytest.mark.thorough
@pytest.mark.parametrize("script", [ppo, ppo_lstm])
def test_each_part_of_a_multi_discrete_action_is_masked(script):
    settings = on_probe(script, "Locks", "multi_discrete", where="info")
    assert train(script, **settings, env_backend="async", env_workers=1).evaluation.lengths == [2, 2]


@pytest.mark.parametrize("double_q", [False, True])
def test_dqn_bootstraps_from_the_mask_of_the_state_that_it_bootstraps_from(double_q):
    """Three windows of 3 steps: whole, cut off at its first, and cut off at its second. Step k allows action k."""

    def q_values(obs):
        return torch.tensor([10.0, 20, 30, 1000]).expand(3, 4)

    zeros, no, truncated = torch.zeros(3, 3, 1), torch.zeros(3, 3, dtype=torch.bool), torch.eye(3).roll(1, 1).bool()
    next_mask = torch.eye(3, 4, dtype=torch.bool)[:, None].expand(3, 3, 4)
    window = solorl.Transition(zeros, zeros.long(), zeros[..., 0], zeros, no, truncated, None, next_mask)
    loss, _ = dqn.dqn_loss(q_values, q_values, window, dqn.Args(gamma=1, double_q=double_q))
    assert loss.item() == pytest.approx((19.5 + 0 + 9.5) / 3)  # targets of 30, 10 and 20 for a value of 10


def test_masks_are_replayed_after_a_resume():
    train(dqn, **on_probe(dqn, "Locks", where="method"), run_dir="run")
    dqn.train(dqn.Args(resume="run", total_timesteps=512))
    stored = {name: torch.cat(rows) for name, rows in load("run/checkpoint.pt")["parts"]["replay"]["fields"].items()}
    assert stored["mask"].gather(-1, stored["action"]).all() and (stored["mask"].sum(-1) == 2).all()
    assert torch.equal(stored["next_mask"].all(-1), stored["terminated"])


@scripts_where(lambda script: "discrete" in script.SCRIPT.actions)
def test_every_script_that_makes_a_discrete_choice_takes_masks(script):
    assert script.SCRIPT.masks


def test_copy_that_cannot_honour_a_mask_says_so(capsys):
    copy = edited(c51, ", masks=True", "", "my_c51.py")
    assert script_command(copy, *flags(copy, env_id="Taxi-v4")) == 2
    assert "my_c51.py cannot honour. Use ppo.py, c51.py, dqn.py" in capsys.readouterr().err
    assert script_command(copy, *flags(copy, env_id="Taxi-v4", action_mask=False)) == 0


@pytest.mark.thorough
@scripts_where(lambda script: script.SCRIPT.family == "dqn")
def test_values_bootstrap_from_allowed_actions_alone(script, monkeypatch):
    """The last action is never allowed, and the network gives it a value of 1000, or the highest atom."""
    forward = script.Policy.forward

    def tempting(policy, *given, **named):
        values = torch.zeros_like(outputs := forward(policy, *given, **named))
        within = [-1] if hasattr(policy, "atoms") else [slice(None)] if hasattr(policy, "n_quantiles") else []
        values[..., -1, *within] = 1000
        return outputs + values

    settings = on_probe(script, "Locks", where="info", never_last=True) | {"learning_rate": 0, "n_step": 1}
    plain = charts(train(script, **settings).run_dir)
    monkeypatch.setattr(script.Policy, "forward", tempting)
    tempted = charts(train(script, **settings).run_dir)
    assert all(np.allclose(tempted[tag], plain[tag], atol=1e-4) for tag in plain if tag.startswith("losses/"))


def test_mask_on_continuous_actions_is_refused():
    with pytest.raises(solorl.UserError, match="cannot apply to its continuous actions"):
        train(ppo_continuous, **on_probe(ppo_continuous, "Locks", where="info"))


def test_copy_that_claims_to_honour_masks_and_does_not_is_stopped():
    with pytest.raises(solorl.UserError, match="mask forbids"):
        train(edited(c51, "obs, envs.mask,", "obs, None,", "my_c51.py"), env_id="Taxi-v4")


@pytest.mark.parametrize("wrapper", ["FlattenObservation", 'FrameStackObservation{"stack_size": 2}'])
def test_mask_outlives_a_wrapper_that_reshapes_the_observation(wrapper):
    settings = on_probe(ppo, "Locks", where="obs") | {"env_wrapper": f"gymnasium.wrappers:{wrapper}"}
    assert train(ppo, **settings).evaluation.lengths == [2, 2]


def read(mask, choices=(3,), method=None, **ending):
    reader = MaskReader(Schema(Discrete(2), MultiDiscrete(choices)), choices, "given")
    reader.method = method
    return reader.read(0, {"action_mask": mask}, **ending).tolist()


def test_forms_of_a_mask():
    assert read([1, 0, 1]) == read(np.float32([1, 0, 1])) == read((True, False, True)) == [True, False, True]
    assert read((np.int8([0, 1]), np.int8([1, 0, 0])), (2, 3)) == read([0, 1, 1, 0, 0], (2, 3)) == [0, 1, 1, 0, 0]
    assert read([1, 1, 0], method=lambda: [0, 1, 1]) == [False, True, False]
    assert read(None, terminated=True) == read([0, 0, 0], truncated=True) == [True] * 3


@pytest.mark.parametrize(
    ("mask", "message"),
    [([0, 2], "needs 3 entries"), ([0, 1, 2], "needs 3 entries"), ([0, 0, 0], "allows nothing"), (None, "every reset")],
)
def test_bad_mask(mask, message):
    with pytest.raises(solorl.UserError, match=message):
        read(mask)


@pytest.mark.slow
@pytest.mark.parametrize("script", [ppo, dqn])
def test_masked_taxi_is_solved(script):
    assert script.train(script.Args(env_id="Taxi-v4", eval_episodes=200)).evaluation.mean > 7
