"""Every script learns tiny tasks with known answers, and each probe fails when its fault is put in."""

import dataclasses

import numpy as np
import pytest
import torch
from probes import ACTIONS, OBSERVATIONS, Fork
from support import (
    SCRIPTS,
    edited,
    has_flag,
    is_sample,
    load,
    name_of,
    on_probe,
    plays_episodes,
    quick_where,
    scripts_where,
    sees_pixels,
    sees_rows,
    slow_unless,
    steps_together,
    takes_pettingzoo,
    train,
)

import evals
import solorl
from algos import pqn, pqn_atari
from solorl.envs.sync import SyncBackend
from solorl.schema import Schema

pytestmark = pytest.mark.thorough


def learn(script, **settings):
    """Some 300 updates, with the flags that suit so few and returns between 0 and 1."""
    quick = {"total_timesteps": 2560, "num_envs": 8, "learning_rate": 5e-3, "eval_episodes": 0, "v_min": -1, "v_max": 2}
    if has_flag(script, "policy_frequency"):
        quick |= {"learning_starts": 512, "batch_size": 64, "tau": 0.3, "alpha": 0.01, "policy_frequency": 2}
    if has_flag(script, "target_entropy_scale"):
        quick |= {"tau": 0.3, "alpha": 0.01}
    if hasattr(script, "a2c_loss"):  # one update for each rollout
        quick |= {"num_steps": 2}
    if has_flag(script, "norm_momentum"):
        # Running statistics must keep up with the weights.
        quick |= {"norm_momentum": 0.9, "renorm_starts": 10_000, "learning_rate": 2e-3, "policy_frequency": 1}
    if has_flag(script, "exploration_noise"):
        # With no entropy to hold it back, an actor that outruns its critic sticks to a bound.
        quick |= {"policy_frequency": 10, "gradient_steps": 2, "exploration_noise": 0.3}
    if sees_pixels(script):
        # At the fork, a stack that shows the way to a state is not the stack whose value was learned.
        quick |= {"frame_stack": 1, "learning_rate": 1e-3}
    if plays_episodes(script):
        quick |= {"population_size": 64, "num_envs": 64, "num_directions": 32, "top_directions": 32, "noise_std": 0.1}
        quick |= {"total_timesteps": 6400, "learning_rate": 0.02 if has_flag(script, "noise_std") else 2e-3}
    if has_flag(script, "updates_per_step"):
        quick |= {"population_size": 16, "total_timesteps": 800, "updates_per_step": 0.25, "tau": 0.3}
        quick["init_variance"] = 1e-3  # the paper's, for so few generations
    if has_flag(script, "strategy"):
        quick |= {"population_size": 2, "num_envs": 16, "total_timesteps": 7680, "learning_rate_range": (1e-3, 3e-3)}
    return train(script, **quick | settings)


def check_ending(script, real_ending, time_limit):
    settings = on_probe(script, "Fork", real_ending=real_ending) | {"max_episode_steps": 1 if time_limit else None}
    result = learn(script, **settings)
    env = evals.make_env(result.run_dir)
    fork = env.unwrapped.env.envs["solo"] if takes_pettingzoo(script) else env.unwrapped
    seen = next(seen for seed in range(99) for seen in [env.reset(seed=seed)] if fork.state == Fork.FORK)
    high = fork.place(solorl.Player(result.policy, env)(*seen)).mean()
    assert high < 0.25 if real_ending else high > 0.75, "wrong turn at the fork"


@quick_where(sees_rows, among=steps_together)
def test_time_limit_bootstraps_from_the_true_last_observation(script):
    check_ending(script, real_ending=False, time_limit=True)


@quick_where(sees_rows, among=steps_together)
@pytest.mark.parametrize("time_limit", [False, True], ids=["alone", "on_the_limit"])
def test_real_ending_does_not_bootstrap(script, time_limit):
    check_ending(script, real_ending=True, time_limit=time_limit)


ENDING_FAULTS = {
    "bootstraps_from_next_episode": (False, lambda step: {"reached_obs": step.obs}),
    "time_limit_taken_as_ending": (False, lambda step: {"terminated": step.terminated | step.truncated}),
    "ending_taken_as_time_limit": (True, lambda step: {"terminated": step.terminated & ~step.truncated}),
}


@quick_where(is_sample, among=steps_together)
@pytest.mark.parametrize("fault", ENDING_FAULTS)
def test_ending_probes_catch(script, fault, monkeypatch):
    real_ending, corrupt = ENDING_FAULTS[fault]
    true_step = solorl.Envs.step

    def faulty_step(envs, action):
        step = true_step(envs, action)
        return dataclasses.replace(step, **corrupt(step))

    monkeypatch.setattr(solorl.Envs, "step", faulty_step)
    with pytest.raises(AssertionError, match="wrong turn"):
        check_ending(script, real_ending, time_limit=True)


@quick_where(
    is_sample, among=lambda script: sees_rows(script) and steps_together(script) and not takes_pettingzoo(script)
)
def test_time_limit_probe_catches_an_overwritten_array(script, monkeypatch):
    true_step = SyncBackend.step

    def copy_too_late(backend, actions, rows):
        outcome = true_step(backend, actions)
        return outcome._replace(final_fields={"obs": np.array([env.unwrapped.obs for env in backend._envs])})

    monkeypatch.setattr(SyncBackend, "step", copy_too_late)
    with pytest.raises(AssertionError, match="wrong turn"):
        check_ending(script, real_ending=False, time_limit=True)


def check_cue(script, **kwargs):
    """Judged after reload, on every episode from the first."""
    settings = on_probe(script, "Cue", **kwargs)
    for swapped in (False, True) if settings["env_kwargs"]["actions"] == "discrete" else (False,):
        run_dir = learn(script, **on_probe(script, "Cue", **kwargs, swapped=swapped)).run_dir
        assert min(evals.evaluate(run_dir, eval_episodes=12).returns) > 0.8, "cue missed"


@quick_where(is_sample, among=sees_rows)
@pytest.mark.parametrize("observations", [name for name in OBSERVATIONS if name != "near_1000"])
def test_learns_from_observations_in(script, observations):
    check_cue(script, observations=observations)


@scripts_where(sees_rows)
def test_learns_from_observations_near_1000(script):
    check_cue(script, observations="near_1000")


@pytest.mark.slow
@scripts_where(sees_pixels)
@pytest.mark.parametrize("frame_stack", [4, 1])
def test_learns_motion_from_colour_images_only_with_a_stack(script, frame_stack):
    run_dir = learn(script, env_id="pixel_probes:Drift-v0", frame_stack=frame_stack).run_dir
    assert min(evals.evaluate(run_dir, eval_episodes=12).returns) == (frame_stack > 1)


SCRIPTS_AND_ACTIONS = [
    pytest.param(script, actions, id=f"{name_of(script)}-{actions}", marks=slow_unless(quick))
    for script in filter(sees_rows, SCRIPTS)
    for actions, (kind, *_) in ACTIONS.items()
    if kind in script.SCRIPT.actions
    for quick in [
        is_sample(script)
        or (kind != "continuous" and "continuous" not in script.SCRIPT.actions)
        or actions == "lopsided"
    ]
]


@pytest.mark.parametrize(("script", "actions"), SCRIPTS_AND_ACTIONS)
def test_learns_actions_in(script, actions):
    check_cue(script, actions=actions)


@pytest.mark.slow
@scripts_where(lambda script: has_flag(script, "exploration_noise"))
def test_deterministic_actor_does_not_stick_to_a_bound_with_its_defaults(script):
    task = {"env_id": "probes:Cue-v0", "env_kwargs": {"actions": "lopsided"}}
    args = script.Args(**task, total_timesteps=script.Args.learning_starts + 3000, torch_threads=1)
    assert min(script.train(args).evaluation.returns) > 0.8


@pytest.mark.slow
@scripts_where(lambda script: sees_rows(script) and not takes_pettingzoo(script))
@pytest.mark.parametrize("observations", OBSERVATIONS)
def test_observation_probes_catch_a_lost_entry(script, observations, monkeypatch):
    encode = Schema.encode

    def without_the_last_two(schema, obs):
        row = encode(schema, obs)
        row[-2:] = 0
        return row

    monkeypatch.setattr(Schema, "encode", without_the_last_two)
    with pytest.raises(AssertionError, match="cue missed"):
        check_cue(script, observations=observations)


@pytest.mark.parametrize(
    ("script", "actions"),
    [case for case in SCRIPTS_AND_ACTIONS if case.values[1] != "continuous" and not takes_pettingzoo(case.values[0])],
)
def test_action_probes_catch_unconverted_actions(script, actions, monkeypatch):
    monkeypatch.setattr(Schema, "decode", lambda schema, rows: rows)
    monkeypatch.setattr(solorl.ActionScaler, "forward", lambda scaler, action: action)
    with pytest.raises(AssertionError, match="is not in"):
        check_cue(script, actions=actions)


@scripts_where(lambda script: "continuous" in script.SCRIPT.actions)
def test_lopsided_probe_catches_clipping_without_scaling(script, monkeypatch):
    monkeypatch.setattr(solorl.ActionScaler, "forward", lambda scaler, action: action)
    with pytest.raises(AssertionError, match="cue missed"):
        check_cue(script, actions="lopsided")


@quick_where(is_sample, among=sees_rows)
def test_near_1000_probe_catches_statistics_lost_on_reload(script, monkeypatch):
    monkeypatch.setattr(getattr(script, "BatchRenorm", solorl.Normalizer), "_load_from_state_dict", lambda *_: None)
    with pytest.raises(solorl.UserError, match="other outputs"):
        check_cue(script, observations="near_1000")
    monkeypatch.setattr(evals.models, "matches_fingerprint", lambda *_: True)
    with pytest.raises(AssertionError, match="cue missed"):
        check_cue(script, observations="near_1000")


def check_intervals(script, num_envs, monkeypatch):
    events = []
    minimize, polyak_average = solorl.minimize, script.polyak_average
    monkeypatch.setattr(solorl, "minimize", lambda *given: events.append("u") or minimize(*given))
    monkeypatch.setattr(script, "polyak_average", lambda *given: events.append("T") or polyak_average(*given))
    intervals = {"learning_starts": 20, "train_frequency": 2, "target_network_frequency": 10}
    run_dir = train(script, num_envs=num_envs, total_timesteps=210, **intervals).run_dir
    assert "".join(events) == "uuuuuT" * 19, "intervals drift"
    parts = load(run_dir / "checkpoint.pt")["parts"]
    target, policy = ({k: v for k, v in parts[name].items() if "reward_" not in k} for name in ("target", "policy"))
    torch.testing.assert_close(target, policy, rtol=0, atol=0)


with_hard_target = scripts_where(lambda script: has_flag(script, "target_network_frequency"))


@with_hard_target
@pytest.mark.parametrize("num_envs", [1, 3, 7])
def test_updates_keep_their_intervals(script, num_envs, monkeypatch):
    check_intervals(script, num_envs, monkeypatch)


@with_hard_target
@pytest.mark.parametrize("num_envs", [3, 7])
def test_interval_probe_catches_checking_once_per_vector_step(script, num_envs, monkeypatch):
    new_updates = solorl.Run.new_updates
    monkeypatch.setattr(solorl.Run, "new_updates", lambda *given: new_updates(*given)[-1:])
    with pytest.raises(AssertionError, match="intervals drift"):
        check_intervals(script, num_envs, monkeypatch)


with_minibatches = scripts_where(lambda script: has_flag(script, "num_minibatches"))
ONE_SAMPLE = {
    "leftover": {"num_envs": 1, "num_steps": 5, "num_minibatches": 3, "total_timesteps": 20},
    "whole_rollout": {"num_envs": 1, "num_steps": 1, "num_minibatches": 1, "total_timesteps": 20},
}


@with_minibatches
@pytest.mark.parametrize("case", ONE_SAMPLE)
def test_minibatch_of_one_sample_gives_no_nan(script, case):
    assert np.isfinite(train(script, **ONE_SAMPLE[case], population_size=1).evaluation.mean)


@scripts_where(lambda script: hasattr(script, "ppo_loss") and sees_rows(script) and not has_flag(script, "num_heads"))
@pytest.mark.filterwarnings("ignore:std")
def test_leftover_probe_catches_a_sample_deviation_per_minibatch(script):
    line = "    ratio = log_ratio.exp()\n"
    faulty = edited(script, line, line + "    batch.advantage /= batch.advantage.std()\n", "faulty.py")
    with pytest.raises(solorl.NonFiniteError, match="losses/policy_loss is nan"):
        train(faulty, **ONE_SAMPLE["leftover"], population_size=1)


@pytest.mark.parametrize("script", [pqn, pqn_atari])
@pytest.mark.parametrize("num_envs", [1, 3, 7])
def test_pqn_holds_its_updates_per_step(script, num_envs, monkeypatch):
    updates = []
    monkeypatch.setattr(solorl, "minimize", lambda *_: updates.append(1))
    train(
        script, num_envs=num_envs, num_steps=8, batch_size=4, num_minibatches=None, update_epochs=2, total_timesteps=168
    )
    assert len(updates) == 168 / 2


@scripts_where(lambda script: "discrete" in script.SCRIPT.actions and not takes_pettingzoo(script))
@pytest.mark.parametrize("stochastic", [False, True])
def test_act_honours_a_mask(script, stochastic):
    frames = {"frame_stack": 1, "frame_shape": (1, 36, 36)} if sees_pixels(script) else {}
    spaces = solorl.Spaces(6, "", "discrete", 1, "", action_choices=(3,), **frames)
    policy, allowed = script.Policy(spaces, script.Args()), torch.arange(30) % 3
    action, _ = policy.act(
        torch.ones(30, *spaces.obs_shape), None, torch.eye(3, dtype=torch.bool)[allowed], stochastic=stochastic
    )
    assert action.flatten().tolist() == allowed.tolist()
