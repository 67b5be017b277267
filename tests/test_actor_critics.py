"""SAC, CrossQ, TD3 and DDPG: action bounds, targets, and the order and the cost of their updates."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from support import charts, flags, has_flag, load, on_probe, script_command, scripts_where, train
from torch import nn
from torch.distributions import Normal, TanhTransform
from torch.utils.flop_counter import FlopCounterMode

import evals
import solorl
from algos import crossq, ddpg, flash_sac, sac, td3

LOPSIDED = solorl.Spaces(1, "", "continuous", 2, "", (-1.0, 10.0), (1.0, 20.0))
actor_critics = scripts_where(lambda script: has_flag(script, "policy_frequency"))
with_entropy = scripts_where(lambda script: hasattr(script, "squashed_gaussian"))


@pytest.mark.thorough
@actor_critics
def test_bounds_change_nothing_but_the_units(script):
    """The reward depends on where an action lies between its bounds, so any noise or density in raw units shows."""
    square, lopsided = (
        train(script, **on_probe(script, "Tripwire", name), learning_rate=0) for name in ("square", "lopsided")
    )
    for tag, points in charts(square.run_dir).items():
        if tag != "charts/SPS":
            theirs = torch.tensor(charts(lopsided.run_dir)[tag])
            torch.testing.assert_close(torch.tensor(points), theirs, atol=1e-5, rtol=0, msg=tag)


@actor_critics
@pytest.mark.parametrize("actions", ["unbounded", "half_open", "huge"])
def test_unbounded_actions_are_refused_with_the_reason(script, actions, capsys):
    assert script_command(script, *flags(script, **on_probe(script, "Cue", actions))) == 2
    message = capsys.readouterr().err
    assert f"dimension {int(actions == 'half_open')} runs from" in message and "between the bounds" in message
    assert not list(Path().iterdir())


@scripts_where(lambda script: has_flag(script, "exploration_noise"))
def test_exploration_noise_follows_each_dimensions_bounds(script):
    torch.manual_seed(0)
    policy, obs = script.Policy(LOPSIDED, script.Args(exploration_noise=0.1)), torch.zeros(20_000, 1)
    noise = policy.act(obs, stochastic=True)[0] - policy.act(obs)[0]
    assert noise.std(0).tolist() == pytest.approx([0.1, 0.5], rel=0.03)


def test_smoothing_is_clipped_and_stays_within_the_bounds():
    torch.manual_seed(0)
    action = td3.smoothed(torch.tensor([0.0, 0.9]).expand(20_000, 2), td3.Args(policy_noise=0.2, noise_clip=0.5))
    assert torch.stack(action.aminmax(dim=0)).flatten().tolist() == pytest.approx([-0.5, 0.4, 0.5, 1.0])
    assert action[:, 0].std().item() == pytest.approx(0.2, rel=0.03)


@with_entropy
@pytest.mark.parametrize("mean", [0.0, 1.5, -40.0])
def test_log_probability_matches_torch_even_where_tanh_saturates(script, mean):
    gaussian = Normal(torch.full((50, 2), mean), torch.tensor([0.1, 2.0]).expand(50, 2))
    torch.manual_seed(0)
    action, log_prob = script.squashed_gaussian(gaussian.loc, gaussian.scale.log())
    torch.manual_seed(0)
    u = gaussian.rsample()
    expected = (gaussian.log_prob(u) - TanhTransform().log_abs_det_jacobian(u, None)).sum(-1)
    torch.testing.assert_close((action, log_prob), (u.tanh(), expected), atol=1e-3, rtol=0)


@with_entropy
@pytest.mark.parametrize(("entropy", "direction"), [(-3.0, 1), (-2.0, 0), (1.0, -1)])
def test_temperature_rises_when_entropy_is_short(script, entropy, direction):
    temperature = script.Temperature(1.0)
    solorl.minimize(temperature.loss(torch.tensor(entropy), target_entropy=-2), solorl.Adam(temperature, lr=0.1))
    assert temperature().item() == pytest.approx(math.exp(0.1 * direction))


@with_entropy
@pytest.mark.parametrize("alpha", [0.0, 0.2])
def test_temperature_can_be_fixed(script, alpha):
    assert charts(train(script, alpha=alpha, autotune=False).run_dir)["losses/alpha"] == [(256, pytest.approx(alpha))]
    with pytest.raises(solorl.UserError, match="cannot be tuned"):
        script.Args(alpha=0)


class Actor:
    """Takes a tenth of the observation as its action, with a log-probability of -2."""

    normalizer = features = nn.Identity()

    def __call__(self, obs):
        return obs / 10

    choose = __call__

    def sample(self, obs):
        return self(obs), torch.full((len(obs),), -2.0)


def twins(*offsets):
    """Q_i(s, a) = s + 10 a + offset i."""
    return lambda obs, action, count=2: ((obs + 10 * action).T + torch.tensor(offsets)[:, None])[:count].squeeze(0)


@pytest.mark.parametrize(("terminated", "truncated"), [(False, False), (False, True), (True, False)])
def test_critic_targets_by_hand(terminated, truncated):
    obs, action, reward, next_obs = torch.ones(1, 1), torch.zeros(1, 1), torch.tensor([5.0]), torch.tensor([[3.0]])
    batch = solorl.Transition(obs, action, reward, next_obs, torch.tensor([terminated]), torch.tensor([truncated]))
    online, target, alpha, gamma = twins(1.0, 0.0), twins(4.0, 2.0), torch.tensor(0.25), 0.5

    def error(next_value, q_values=(2, 1)):
        return pytest.approx(
            sum((5 + gamma * next_value * (not terminated) - q) ** 2 for q in q_values) / len(q_values)
        )

    assert sac.critic_loss(Actor(), online, target, batch, alpha, gamma)[0].item() == error(6 + 2 + 0.5)
    assert crossq.critic_loss(Actor(), online, batch, alpha, gamma)[0].item() == error(6 + 0 + 0.5)
    assert td3.critic_loss(Actor(), online, target, batch, td3.Args(gamma=gamma, noise_clip=0))[0].item() == error(
        6 + 2
    )
    assert ddpg.critic_loss(Actor(), twins(1.0), twins(4.0), batch, ddpg.Args(gamma=gamma))[0].item() == error(
        6 + 4, [2]
    )


def test_actor_losses_by_hand():
    obs, critics = torch.ones(1, 1), twins(1.0, 0.0)
    for script in (sac, crossq):
        assert torch.stack(script.actor_loss(Actor(), critics, obs, torch.tensor(0.25))).tolist() == [-0.5 - 2, 2]
    assert td3.actor_loss(Actor(), critics, obs) == ddpg.actor_loss(Actor(), twins(1.0), obs) == -3


@pytest.mark.thorough
@actor_critics
@pytest.mark.parametrize("num_envs", [1, 3, 7])
@pytest.mark.parametrize(("every", "times"), [(5, 1), (10, 2)])
def test_updates_per_step_hold_for_any_number_of_environments(script, num_envs, every, times, monkeypatch):
    events = []

    def watch(name, letter):
        function = getattr(script, name, None)
        monkeypatch.setattr(script, name, lambda *given: events.append(letter) or function(*given), raising=False)

    watch("critic_loss", "c"), watch("actor_loss", "A"), watch("polyak_average", "t")
    rates = {"learning_starts": 30, "train_frequency": every, "gradient_steps": times}
    train(script, num_envs=num_envs, total_timesteps=210, policy_frequency=3, eval_episodes=0, **rates)
    assert "".join(events) == 12 * {td3: "cccAt", ddpg: "cccAt", crossq: "cccA"}.get(script, "ctctctA")


@scripts_where(lambda script: hasattr(script, "polyak_average") and has_flag(script, "policy_frequency"))
def test_every_target_network_follows_its_own_online_one(script):
    fixed = {"policy_frequency": 1, "tau": 0.25, "anneal_lr": False}

    def parts(**settings):
        return load(train(script, **fixed, **settings).run_dir / "checkpoint.pt")["parts"]

    start, after_one_update = parts(total_timesteps=72), parts(total_timesteps=80)  # a head may start at zero
    pairs = {"target": "critic", "target_policy": "policy"}
    for target in pairs.keys() & start.keys():
        for name in (name for name in start[target] if name.endswith(("weight", "bias"))):
            old, new = start[target][name], after_one_update[pairs[target]][name]
            assert not torch.equal(old, new)
            torch.testing.assert_close(after_one_update[target][name], 0.75 * old + 0.25 * new, atol=1e-7, rtol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize(("script", "products"), [(sac, 16), (crossq, 20), (td3, 14), (ddpg, 10)])
def test_updates_make_no_product_that_they_do_not_use(script, products):
    """Counted in passes of a batch through a hidden layer. A critic's weight gradient in the actor's step adds one."""
    sizes = {"hidden_size": 512, "critic_hidden_size": 512, "batch_size": 64, "num_envs": 1, "train_frequency": 1}
    with FlopCounterMode(display=False) as counter:
        train(script, **sizes, total_timesteps=65, policy_frequency=1, eval_episodes=0, save_model=False)
    assert round(counter.get_total_flops() / (2 * 64 * 512**2)) == products


@pytest.mark.parametrize(
    ("ending", "rewards", "factor", "next_obs"), [("", 6, 0.25, 7), ("truncated", 5, 0.5, 3), ("terminated", 5, 0, 3)]
)
def test_flash_sacs_losses_by_hand(ending, rewards, factor, next_obs):
    ends = {name: torch.tensor([[name == ending], [False]]) for name in ("terminated", "truncated")}
    obs, reached = torch.tensor([[1.0, 3], [3, 7]]).view(2, 2, 1, 1)
    window = solorl.Transition(obs, torch.zeros(2, 1, 1), torch.tensor([[5.0], [2]]), reached, **ends)
    critic, alpha = Tilted(), torch.tensor(0.25)
    for soft in (False, True):
        args = flash_sac.Args(soft_target=soft)
        loss, q_values = flash_sac.critic_loss(Actor(), critic, Certain(), window, 0.5, alpha, args)
        # Its log-probabilities are linear in the atom, so the cross-entropy depends on the target's mean alone.
        target = rewards + factor * (2 * next_obs + 2 + 0.5 * soft)
        assert loss.item() == pytest.approx((critic.atoms / 10).logsumexp(0).item() - target / 10)
        assert q_values.flatten().tolist() == pytest.approx([float((critic.atoms / 10).softmax(0) @ critic.atoms)] * 2)
    assert torch.stack(flash_sac.actor_loss(Actor(), Certain(), torch.ones(1, 1), alpha)).tolist() == [-0.5 - 4, 2]


class Certain:
    """All of the probability is on the atom s + 10 a + 4 in one member, and on s + 10 a + 2 in the other."""

    atoms = torch.tensor([-30.0, *range(-5, 20), 40])

    def __call__(self, obs, action):
        return (twins(4.0, 2.0)(obs, action).round()[..., None] == self.atoms).float().log()


class Tilted(Certain):
    def __call__(self, obs, action):
        return (self.atoms / 10).log_softmax(0).expand(2, len(obs), -1)


def test_projection_keeps_the_mean_between_uneven_atoms_and_stops_at_the_ends():
    atoms, probs = torch.tensor([-4.0, 0, 1, 9]), torch.tensor([[0.125, 0.25, 0.5, 0.125]])
    shares = flash_sac.project(torch.tensor([[-7.0, 1, 3, 20]]), probs, atoms)
    assert shares.tolist() == [[0.125, 0, 0.25 + 0.375, 0.125 + 0.125]]


def test_flash_sac_trains_with_the_flags_of_its_paper():
    words = re.search(r"--num-blocks.*?\.\n", flash_sac.__doc__, re.DOTALL)[0].removesuffix(".\n").split()
    sizes = ["--num-envs", 4, "--train-frequency", 8, "--batch-size", 16, "--learning-starts", 16, "--run-dir", "run"]
    assert script_command(flash_sac, *words, *flags(flash_sac), *sizes) == 0
    parts = load("run/checkpoint.pt")["parts"]
    for name in ("policy", "critic", "target"):  # each has normalised by its batches
        means = [x for key, x in parts[name].items() if key.endswith("running_mean")]
        assert len(means) == 4 and all(mean.any() for mean in means)
    for name in ("policy", "critic"):
        lengths = [x.norm(dim=-1) for key, x in parts[name].items() if re.search(r"layers\.[03]\.weight", key)]
        assert sum(torch.allclose(length, torch.ones(())) for length in lengths) == 4
    assert evals.evaluate("run", eval_episodes=2).mean == json.loads(Path("run/eval.json").read_bytes())["mean"]
