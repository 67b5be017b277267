"""Whole episodes for each member, and the maths of openes.py, ars.py and cem_rl.py."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import probes
import pytest
import torch
from support import charts, load, make_envs, needs_envpool, on_probe, plays_episodes, scripts_where, steps_of, train
from test_infos import UNEVEN
from test_probes import learn

import solorl
from algos import ars, cem_rl, openes

evolving = scripts_where(plays_episodes)


def unchanged(action):
    return action


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["sync", "async", pytest.param("envpool", marks=needs_envpool)])
@pytest.mark.parametrize("num_envs", [3, 7, 9])
def test_each_member_plays_one_whole_episode_of_real_transitions(backend, num_envs):
    """Even members push one way and fall at once. Odd ones follow the pole, and last to the time limit."""
    steady, oracle = (torch.arange(7) % 2).bool(), gym.make("CartPole-v1").unwrapped
    settings = {"env_backend": backend, "num_envs": num_envs, "env_workers": 2, "max_episode_steps": 30}
    with make_envs(**settings, run_dir="run") as envs:
        envs.reset()
        for _ in range(2):
            played = solorl.play_episodes(
                envs, 7, lambda x: (steady & (x[:, 2] + x[:, 3] > 0)).long()[:, None], unchanged
            )
            seen = played.transitions
            assert (played.returns[steady] == 30).all() and (played.returns[~steady] < 12).all()
            assert torch.equal(played.returns, played.lengths.float()) and len(seen.obs) == played.lengths.sum()
            assert (seen.terminated.sum(), seen.truncated.sum()) == (4, 3)
            for obs, action, next_obs in zip(seen.obs, seen.action, seen.next_obs, strict=True):
                oracle.reset()
                oracle.state = obs.double().numpy()
                np.testing.assert_allclose(next_obs, oracle.step(action.item())[0], atol=1e-5)
    lengths = charts("run")["charts/episodic_length"]
    assert len(set(steps_of(lengths))) == 14 and lengths[-1][0] == sum(length for _, length in lengths)


@evolving
def test_the_axis_counts_the_steps_that_were_really_taken(script, monkeypatch):
    step = probes.Clock.step
    monkeypatch.setattr(
        probes.Clock, "step", lambda env, a: setattr(env, "length", 1 + int(9 * env.start)) or step(env, a)
    )
    probes.STEPS.clear()
    run_dir = train(script, **on_probe(script, "Clock"), eval_episodes=0).run_dir
    lengths = [length for _, length in charts(run_dir)["charts/episodic_length"]]
    assert load(run_dir / "model.pt")["step"] == probes.STEPS["Clock"] == sum(lengths) and len(set(lengths)) > 5


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("settings", "message"),
    [(UNEVEN["SameStep"], "a vector class cannot"), (on_probe(ars, "Clock") | {"num_envs": 1}, "--max-episode-steps")],
)
def test_what_cannot_be_played_is_refused(settings, message):
    with pytest.raises(solorl.UserError, match=message):
        train(ars, **settings)


def test_centred_ranks():
    assert openes.centred_ranks(torch.tensor([5.0, -1e9, 7, 5, 1e9])).tolist() == [-0.125, -0.5, 0.25, -0.125, 0.5]


def test_es_gradient_points_up_a_slope_whatever_its_height():
    torch.manual_seed(0)
    half, slope = torch.randn(1000, 3), torch.tensor([3.0, 0, -4])
    noise = torch.cat([half, -half])
    gradient = openes.search_gradient(100 + noise @ slope, noise)
    # The mean of (Phi(z) - 1/2) z is 1 / (2 sqrt(pi)).
    torch.testing.assert_close(gradient, slope / 5 / (2 * np.pi**0.5), atol=0.02, rtol=0)


def test_ars_step_by_hand():
    returns = torch.tensor([[9.0, 2, 1], [1, 3, 9]])  # the middle direction is dropped, and the rest deviate by 4
    assert ars.search_step(returns, torch.eye(3), top=2).tolist() == [1, 0, -1]
    assert ars.search_step(torch.ones(2, 3), torch.eye(3), top=2).tolist() == [0, 0, 0]


@pytest.mark.parametrize("script", [openes, ars])
def test_members_are_mirrored_around_the_model(script, monkeypatch):
    centre, seen, play = train(script, run_dir="run").policy, [], solorl.play_episodes
    monkeypatch.setattr(
        solorl, "play_episodes", lambda *a: seen.append(solorl.member_weights(a[2].__self__.actor)) or play(*a)
    )
    script.train(script.Args(resume="run", total_timesteps=600))
    along, against = (seen[0] - solorl.member_weights(centre.actor)).chunk(2)
    torch.testing.assert_close(along, -against)
    assert along.std() == pytest.approx(script.Args.noise_std, rel=0.3)


def test_cem_refit_by_hand():
    weights, returns = torch.tensor([[9.0], [3], [-9], [6]]), torch.tensor([0.0, 5, 1, 4])
    mean, variance = cem_rl.refit(weights, returns, torch.zeros(1, 1), torch.tensor(0.5))
    assert [mean.item(), variance.item()] == pytest.approx([2 / 3 * 3 + 6 / 3, 2 / 3 * 9 + 36 / 3 + 0.5])


def test_each_cem_learner_gets_the_gradient_that_it_would_get_alone():
    torch.manual_seed(0)
    spaces, args = solorl.Spaces(3, "", "continuous", 2, "", (-1.0,) * 2, (1.0,) * 2), cem_rl.Args(hidden_size=8)
    learners, alone, critics = cem_rl.Policy(spaces, args, 3), cem_rl.Policy(spaces, args), cem_rl.Critic(5, args)
    solorl.set_member_weights(alone.actor, solorl.member_weights(learners.actor)[[1]])
    obs = torch.randn(5, 3)
    cem_rl.actor_loss(learners, critics, obs).backward()
    (-critics(obs, alone(obs))[0].mean()).backward()
    torch.testing.assert_close([p.grad[1] for p in learners.parameters()], [p.grad[0] for p in alone.parameters()])


def test_half_of_cems_population_takes_gradient_steps(monkeypatch):
    seen, refit = [], cem_rl.refit
    monkeypatch.setattr(
        cem_rl, "refit", lambda *given: seen.append((given[0] != given[2]).any(1).tolist()) or refit(*given)
    )
    monkeypatch.setattr(torch, "randn", lambda *shape, **_: torch.zeros(*shape))
    train(cem_rl, run_dir="run", updates_per_step=0.5, total_timesteps=240)
    assert seen == [[False] * 4, [True, True, False, False], [True, True, False, False]]
    parts = load("run/checkpoint.pt")["parts"]
    assert (parts["critic_optimizer"]["count"], parts["actor_optimizer"]["count"]) == (80, 40)


@pytest.mark.thorough
@pytest.mark.parametrize(("real_ending", "value"), [(False, 1), (True, 0)])
def test_cems_critic_bootstraps_at_a_time_limit_only(real_ending, value):
    """The value of the high action at the fork. The actors are chosen by whole episodes, and so cannot show it."""
    settings = on_probe(cem_rl, "Fork", real_ending=real_ending) | {"max_episode_steps": 1, "init_variance": 0.1}
    result = learn(cem_rl, **settings, total_timesteps=1200, updates_per_step=0.5)
    critics = cem_rl.Critic(4, cem_rl.Args(hidden_size=32))
    critics.load_state_dict(load(result.run_dir / "checkpoint.pt")["parts"]["critic"])
    units = load(result.run_dir / "checkpoint.pt")["parts"]["reward_normalizer"]
    q_value = critics(result.policy.normalizer(torch.eye(1, 3)), torch.ones(1, 1)).mean()
    assert (units["offset"] + units["scale"] * q_value).item() == pytest.approx(value, abs=0.3)


def test_unordered_replay_keeps_the_newest_of_any_number():
    spaces = solorl.Spaces(1, "", "discrete", 1, "")
    envs = SimpleNamespace(spaces=spaces, num_envs=3, has_masks=False, device=torch.device("cpu"))
    replay, added = solorl.Replay(envs, 5, 100, ordered=False), 0
    for count in (2, 4, 1, 12, 3):
        number, added = torch.arange(added, added + count).float(), added + count
        replay.add(
            solorl.Transition(number[:, None], number[:, None].long(), number, number[:, None], *[number < 0] * 2)
        )
        sample = replay.sample(200)
        assert sample.reward.unique().tolist() == list(range(added))[-5:] and torch.equal(
            sample.obs[:, 0], sample.reward
        )


@pytest.mark.thorough
@pytest.mark.parametrize("script", [ars, pytest.param(openes, marks=pytest.mark.slow)])
def test_solves_cartpole(script):
    assert script.train(script.Args(total_timesteps=200_000)).evaluation.mean >= 475
