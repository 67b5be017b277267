"""pbt_ppo.py: members stay apart, exchanges follow their rules, and the record tells the truth."""

import csv
import math
from pathlib import Path

import pytest
import torch
from support import charts, flags, load, on_probe, script_command, train

import evals
import solorl
from algos import pbt_ppo, ppo, ppo_continuous
from algos.pbt_ppo import NAMES, Networks, Policy, Swarm

SPACES = {
    "discrete": solorl.Spaces(3, "", "discrete", 1, "", action_choices=(4,)),
    "continuous": solorl.Spaces(3, "", "continuous", 2, "", (-1.0, -1.0), (1.0, 1.0)),
}


def copy_member(stacked, member, alone):
    for layer, own in zip(list(stacked)[::2], list(alone)[::2], strict=True):
        own.load_state_dict({"weight": layer.weight[member].T, "bias": layer.bias[member, 0]})


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("kind", SPACES)
def test_a_members_batched_update_equals_the_plain_scripts_done_alone(kind, activation):
    """Members differ a thousandfold in their rewards, so that a shared scale or gradient norm would show."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "activation": activation}
    spaces, args, scales = SPACES[kind], pbt_ppo.Args(population_size=3, **sizes), torch.tensor([1, 1000, 0.01])
    script = ppo if kind == "discrete" else ppo_continuous
    population, critic = Policy(spaces, args, 3), Networks(3, 3, 1, args, 1.0)
    hyper = dict(zip(NAMES, Swarm(args).values(), strict=True))
    scale_rewards = solorl.RewardScaler(hyper["gamma"])
    optimizer = solorl.StackedAdam(population, critic, rates=hyper["learning_rate"], eps=1e-5)

    loners = []
    for member in range(3):
        own = script.Args(**sizes, **{name: hyper[name][member].item() for name in NAMES})
        policy, own_critic = script.Policy(spaces, own), script.network(3, 1, own, 1.0)
        copy_member(population.actor, member, policy.actor)
        copy_member(critic, member, own_critic)
        adam = solorl.Adam(policy, own_critic, lr=own.learning_rate, eps=1e-5)
        loners.append((own, policy, own_critic, adam, solorl.RewardScaler(own.gamma)))

    for _ in range(3):
        obs, next_obs = torch.randn(2, 10, 4, 3, 3) * scales[:, None].sqrt()
        action = population.distribution.draw(population.each_member(obs), stochastic=True).detach()
        fields = (obs, action, torch.randn(10, 4, 3) * scales, next_obs, *(torch.rand(2, 10, 4, 3) < 0.2))
        rollout = solorl.Transition(*fields)
        rollout.reward = scale_rewards(rollout)
        batch = pbt_ppo.make_batch(population, critic, rollout, hyper)
        for _ in range(5):
            solorl.minimize(
                pbt_ppo.population_loss(population, critic, *solorl.minibatches(batch, 1), hyper)[0], optimizer, 0.5
            )
        population.normalizer.update(obs)

        for member, (own, policy, own_critic, adam, own_scale) in enumerate(loners):
            alone = solorl.Transition(*(field[:, :, member] for field in fields))
            alone.reward = own_scale(alone)
            batch = script.make_batch(policy, own_critic, alone, own.gamma, own)
            for _ in range(5):
                solorl.minimize(script.ppo_loss(policy, own_critic, *solorl.minibatches(batch, 1), own)[0], adam, 0.5)
            policy.normalizer.update(alone.obs)
            together = population.each_member(obs)[:, :, member], critic(population.normalizer(obs))[:, :, member]
            apart = policy(alone.obs), own_critic(policy.normalizer(alone.obs))
            torch.testing.assert_close(together, apart, atol=2e-5, rtol=1e-4)
            if kind == "continuous":
                torch.testing.assert_close(population.distribution.log_std[member], policy.log_std)


def swarm_of(members, seed=0):
    torch.manual_seed(seed)
    return Swarm(pbt_ppo.Args(population_size=members))


def test_hyperparameters_start_evenly_on_their_scales():
    values = dict(zip(NAMES, swarm_of(20_000).values(), strict=True))
    for name in NAMES:
        low, high = getattr(pbt_ppo.Args, f"{name}_range")
        middle = 1 - math.sqrt((1 - low) * (1 - high)) if name in ("gamma", "gae_lambda") else math.sqrt(low * high)
        assert [values[name].min(), values[name].max()] == pytest.approx([low, high], rel=0.01)
        assert (values[name] < middle).float().mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("members", [1, 8, 9])
def test_cso_moves_each_loser_and_leaves_each_winner(members, monkeypatch):
    swarm, returns, draws, rand = swarm_of(members), torch.randn(members), [], torch.rand
    velocity, position = swarm.velocity.normal_(0, 2).clone(), swarm.position.clone()
    monkeypatch.setattr(torch, "rand", lambda *shape: draws.append(rand(*shape)) or draws[-1])
    source = swarm.compete(returns)
    lost = source != torch.arange(members)
    assert lost.sum() == len(source[lost].unique()) == members // 2 and not lost[source].any()
    assert (returns[source[lost]] > returns[lost]).all()
    assert torch.equal(swarm.position[:, ~lost], position[:, ~lost])
    assert torch.equal(swarm.velocity[:, ~lost], velocity[:, ~lost])
    r1, r2 = draws[0]
    assert len(draws[0].unique()) == 2 * len(NAMES) * (members // 2)
    for i in lost.nonzero()[:, 0]:
        options = r1 * velocity[:, i, None] + r2 * (position[:, source[i]] - position[:, i])[:, None]
        assert torch.isclose(options, swarm.velocity[:, i, None]).all(0).sum() == 1
    torch.testing.assert_close(
        swarm.position[:, lost], (position + swarm.velocity).clamp(swarm.low, swarm.high)[:, lost]
    )


@pytest.mark.parametrize(("members", "fifth"), [(1, 0), (2, 1), (8, 2), (20, 4)])
def test_truncation_replaces_the_worst_fifth_with_perturbed_copies_of_the_best(members, fifth):
    swarm, returns = swarm_of(members), torch.randperm(members).float()
    swarm.position.lerp_((swarm.low + swarm.high) / 2, 0.9)
    position = swarm.position.clone()
    source = swarm.truncate(returns, 1.5)
    lost = source != torch.arange(members)
    assert torch.equal(lost, returns < fifth) and (returns[source[lost]] >= members - fifth).all()
    factors = (swarm.position - position[:, source]).exp()
    assert (factors[:, ~lost] == 1).all() and len(factors[:, lost].unique()) == len(NAMES) * fifth
    assert ((factors >= 1 / 1.5) & (factors <= 1.5)).all()


def rows_of(path):
    with Path(path).open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


@pytest.mark.parametrize("strategy", ["cso", "truncation"])
def test_losers_take_the_whole_state_and_the_model_is_the_best_member(strategy):
    settings = on_probe(pbt_ppo, "Clock", "continuous", length=5, bonus=1) | {"population_size": 4, "num_envs": 8}
    train(pbt_ppo, **settings, strategy=strategy, round_rollouts=1, warmup_rounds=2, total_timesteps=768, run_dir="run")
    rounds = [[row for row in rows_of("run/lineage.csv") if row["round"] == n] for n in range(1, 7)]
    assert [any(row["goes_on_from"] != row["member"] for row in rows) for rows in rounds] == [False] * 2 + [True] * 4

    parts, source = load("run/checkpoint.pt")["parts"], [int(row["goes_on_from"]) for row in rounds[-1]]
    state = [*parts["optimizer"]["means"], *parts["optimizer"]["squares"], parts["optimizer"]["steps"]]
    state += [tensor for name in ("population", "critic") for tensor in parts[name].values()]
    state = [tensor for tensor in state if tensor.ndim and len(tensor) == 4]
    assert len(state) == 21 and all(torch.equal(tensor, tensor[source]) for tensor in state)
    assert len(parts["population"]["actor.0.weight"].unique(dim=0)) == len(set(source))

    best = max(rounds[-1], key=lambda row: row["return"])
    for name, tensor in evals.load_policy("run").state_dict().items():
        if parts["population"][name].shape != tensor.shape:
            assert torch.equal(tensor[0], parts["population"][name][int(best["member"])]), name

    schedule = rows_of("run/schedule.csv")
    assert schedule[-1]["member"] == best["member"] and len(schedule) == 6
    for rows, earlier, later in zip(rounds, schedule, schedule[1:], strict=False):
        assert rows[int(later["member"])]["goes_on_from"] == earlier["member"]
        assert rows[int(earlier["member"])].items() >= earlier.items()


def test_members_are_ranked_by_the_raw_return_of_their_own_environments():
    """With one episode each per round, the lineage repeats the charts. A round waits for episodes to end."""
    settings = on_probe(pbt_ppo, "Clock", length=20, bonus=1) | {"population_size": 4, "round_rollouts": 1}
    train(pbt_ppo, **settings, checkpoint_seconds=0, run_dir="run")
    rows, points = rows_of("run/lineage.csv"), charts("run")
    assert [row["step"] for row in rows] == [128] * 4 + [256] * 4
    assert [row["return"] for row in rows] == [value for _, value in points["charts/episodic_return"]]
    assert points["population/best_return"][0] == (128, max(row["return"] for row in rows[:4]))
    assert points["hyperparameters/gamma/lowest"][0][1] == pytest.approx(min(row["gamma"] for row in rows[:4]))


def test_run_too_short_to_exchange_says_so(capsys):
    train(pbt_ppo, **on_probe(pbt_ppo, "Clock"), eval_episodes=0)
    assert "only 0 rounds ended" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["--gamma-range", "0.9", "1"], ["--learning-rate-range", "1e-3", "1e-4"]])
def test_bad_range(words, capsys):
    assert script_command(pbt_ppo, *flags(pbt_ppo), *words) == 2
    assert f"{words[0]} needs 0 < LOW <= HIGH" in capsys.readouterr().err


def test_member_past_the_target_kl_rests_while_the_others_go_on(monkeypatch):
    seen, loss = [], pbt_ppo.population_loss

    def first_is_far(population, *given):
        seen.append(solorl.member_weights(population.actor))
        total, terms = loss(population, *given)
        return total, terms | {"approx_kl": torch.tensor([1.0, 0.0])}

    monkeypatch.setattr(pbt_ppo, "population_loss", first_is_far)
    train(pbt_ppo, population_size=2, target_kl=0.5, total_timesteps=128, eval_episodes=0)
    moved = torch.stack(seen).diff(dim=0).any(-1).T.tolist()
    assert moved == [([True] * 2 + [False] * 6 + [True] * 2 + [False] * 5), [True] * 15]


def test_member_that_has_rested_takes_plain_adams_steps():
    layer, rates = solorl.StackedLinear(2, 1, 1), torch.tensor([0.1, 0.0])
    optimizer = solorl.StackedAdam(layer, rates=rates)
    for rate in (0, 0, 0, 0.1):
        rates[1], before = rate, layer.bias.detach().clone()
        solorl.minimize(layer.bias.sum(), optimizer)
    assert (before - layer.bias).flatten().tolist() == pytest.approx([0.1, 0.1], rel=1e-3)
