"""RND and ICM: what the bonus is paid for, and where its return stops."""

import torch
from support import charts, on_probe, scripts_where, train

import solorl
from algos import ppo_icm, ppo_rnd

curious = scripts_where(lambda script: script in (ppo_rnd, ppo_icm))
SPACES = solorl.Spaces(3, "", "discrete", 1, "", action_choices=(3,))


@curious
def test_reset_is_not_taken_for_a_transition(script, monkeypatch):
    """Clock observes the step in its episode and the episode's number."""
    module, seen = ppo_rnd.Novelty if script is ppo_rnd else ppo_icm.Curiosity, []
    forward = module.forward
    monkeypatch.setattr(module, "forward", lambda self, *given: seen.append(given) or forward(self, *given))
    train(script, **on_probe(script, "Clock") | {"max_episode_steps": 3})
    assert {time for given in seen for time in given[-1][..., 0].flatten().tolist()} == {1, 2, 3}
    for obs, _, next_obs in seen if script is ppo_icm else ():
        assert ((next_obs - obs) == torch.tensor([1, 0, 0])).all()


@curious
def test_charts_keep_the_bonus_apart_from_the_return(script):
    points = charts(train(script, **on_probe(script, "Clock", length=4)).run_dir)
    assert {value for _, value in points["charts/episodic_return"]} == {40}
    assert points["charts/intrinsic_reward"][0][1] > 0


def test_rnd_has_a_head_for_each_return_and_only_the_rewards_stops_at_an_ending():
    class Policy:
        features = torch.nn.Identity()

        def log_prob_and_entropy(self, *_):
            return None, None

    def critic(obs):
        return obs * torch.tensor([1, 10])

    obs, reached = torch.tensor([[1.0, 3], [2, 4]]).view(2, 2, 1, 1)
    ended = torch.tensor([[True], [False]])
    rollout = solorl.Transition(obs, obs, torch.tensor([[5.0], [6]]), reached, ended, ended & False)
    bonuses = ppo_rnd.endless_bonuses(lambda obs: 100 * obs[..., 0], rollout)
    args = ppo_rnd.Args(gamma=0.5, int_gamma=0.25, gae_lambda=1, norm_adv=False, ext_coef=2, int_coef=3)
    batch = ppo_rnd.make_batch(Policy(), critic, rollout, bonuses, reached[-1], args)
    returns = [[5, 200 + 0.25 * (400 + 0.25 * 40)], [6 + 0.5 * 4, 400 + 0.25 * 40]]
    assert batch.value_target[:, 0].tolist() == returns
    assert batch.advantage[0].item() == 2 * (5 - 1) + 3 * (returns[0][1] - 10)


def test_rnd_bonus_falls_where_it_has_been_and_its_target_stays():
    torch.manual_seed(0)
    novelty, (seen, unseen) = ppo_rnd.Novelty(SPACES, ppo_rnd.Args()), torch.eye(3).split([2, 1])
    optimizer, target = solorl.Adam(novelty, lr=1e-2), novelty.target(seen)
    for _ in range(200):
        solorl.minimize(novelty(seen).mean(), optimizer)
    assert novelty(unseen) > 100 * novelty(seen).max() and torch.equal(novelty.target(seen), target)


def test_icm_tells_the_action_and_its_forward_loss_leaves_the_features_alone():
    torch.manual_seed(0)
    curiosity = ppo_icm.Curiosity(SPACES, ppo_icm.Args())
    state, action = torch.cartesian_prod(torch.arange(3), torch.arange(3)).T
    steps = torch.eye(3)[state], action[:, None], torch.eye(3)[(state + action) % 3]
    gradients = torch.autograd.grad(curiosity(*steps)[0].sum(), [*curiosity.embed.parameters()], allow_unused=True)
    assert not any(gradient is not None for gradient in gradients)
    optimizer = solorl.Adam(curiosity, lr=3e-3)
    for _ in range(300):
        solorl.minimize(sum(curiosity(*steps)).mean(), optimizer)
    (bonus, inverse), (surprise, _) = curiosity(*steps), curiosity(*steps[:2], steps[2].roll(1, 1))
    assert inverse.max() < 0.01 and surprise.min() > 100 * bonus.max()


def test_icm_bonus_is_the_unpredicted_change_in_features_whatever_their_scale():
    torch.manual_seed(0)
    curiosity, obs, action = ppo_icm.Curiosity(SPACES, ppo_icm.Args()), torch.eye(3), torch.zeros(3, 1)
    torch.nn.init.zeros_(curiosity.forward_model[-1].weight)
    (staying, _), (moving, _) = curiosity(obs, action, obs), curiosity(obs, action, obs.roll(1, 0))
    assert staying.max() == 0 and moving.min() > 0.1
    curiosity.embed[1][-1].weight.data *= 100
    torch.testing.assert_close(curiosity(obs, action, obs.roll(1, 0))[0], moving, rtol=1e-2, atol=0)
