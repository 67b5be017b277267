"""What a run prints and logs means what its reader takes it to mean."""

import copy
import json
import pickle
import re

import gymnasium as gym
import minari
import numpy as np
import probes
import pytest
import torch
from data_probes import played, write
from minari.data_collector import EpisodeBuffer
from support import (
    ASYNC,
    charts,
    flags,
    has_flag,
    load,
    needs_envpool,
    on_probe,
    script_command,
    scripts_where,
    solorl_command,
    train,
)

import evals
import solorl
from algos import bc, dqn, flash_sac, ppo, ppo_continuous
from solorl.envs.backend import BackendRequest, choose_backend
from solorl.envs.make import EnvConfig
from solorl.errors import rounded
from solorl.seeding import Stream, derive_seed


def test_clone_is_not_evaluated_on_its_recording():
    evals.evaluate(run_dir := train(ppo).run_dir, eval_episodes=5, save_dataset="mine/pole-v0")
    env = evals.make_env(run_dir)
    starts = [
        env.reset(seed=derive_seed(1, stream, k))[0]
        for stream in (Stream.EVALUATION, Stream.VALIDATION)
        for k in range(5)
    ]
    assert not np.isin(starts, [episode.observations[0] for episode in minari.load_dataset("mine/pole-v0")]).any()


def test_data_that_holds_the_evaluations_episodes_is_refused():
    env = gym.make("CartPole-v1")
    write("old/pole-v0", [episode | {"seed": derive_seed(1, Stream.EVALUATION, 0)} for episode in played(env, 1)], env)
    settings = {"dataset": "old/pole-v0", "total_updates": 2, "eval_episodes": 1}
    with pytest.raises(solorl.UserError, match="another --seed"):
        bc.train(bc.Args(**settings))
    assert bc.train(bc.Args(**settings, seed=2)).evaluation.mean > 0


class Toll(probes.Clock):
    """Costs of 3, -1 and 4, a step with no entry, and then 0. Only some episodes say how they went."""

    def step(self, action):
        obs, *rest, _ = super().step(action)
        info = {} if self.time == 4 else {"cost": [3, -1, 4, None, 0][self.time - 1]}
        return obs, *rest, info | ({"is_success": True} if self.time == 5 and self.episode % 2 else {})


gym.register(
    "Toll-v0",
    Toll,
    vector_entry_point=lambda num_envs, **kwargs: gym.vector.SyncVectorEnv([lambda: Toll(**kwargs)] * num_envs),
)
TOLL = {"env_id": f"{__name__}:Toll-v0", "env_kwargs": {"actions": "discrete", "length": 5}, "max_episode_steps": None}
COSTS = {"cost": 0, "cost:sum": 6, "cost:max": 4, "cost:min": -1, "cost:mean": 1.5, "cost:any": 1}


@pytest.mark.parametrize("backend", ["sync", "native", ASYNC])
def test_info_is_reduced_over_each_episode(backend):
    result = train(ppo, **TOLL, log_info=tuple(COSTS), env_backend=backend)
    found = charts(result.run_dir)
    assert {key: {value for _, value in found[f"info/{key}"]} for key in COSTS} == {k: {v} for k, v in COSTS.items()}
    assert result.evaluation.info_means() == COSTS
    assert re.search("Mean cost at the last step .*: 0\nMean cost:sum over .*: 6", str(result.evaluation))


@needs_envpool
def test_info_is_reduced_on_envpool():
    """Hopper's reward is its speed, less a tiny cost, and 1 for each step but the one on which it falls."""
    task = {"env_id": "Hopper-v5", "env_backend": "envpool", "max_episode_steps": 5}
    found = charts(train(ppo_continuous, **task, log_info=("x_velocity:sum",)).run_dir)
    speeds, returns = ([value for _, value in found[tag]] for tag in ("info/x_velocity:sum", "charts/episodic_return"))
    assert np.add(speeds, 5) == pytest.approx(returns, abs=0.02) and np.std(speeds) > 0.05


def test_episode_that_does_not_report_success_has_failed():
    assert train(ppo, **TOLL, log_info=("is_success",), eval_episodes=4).evaluation.infos == {
        "is_success": [0, 1, 0, 1]
    }


@pytest.fixture
def a_second_a_step(monkeypatch):
    probes.STEPS.clear()
    clock = type("Time", (), {"monotonic": lambda: sum(probes.STEPS.values())})
    monkeypatch.setattr("solorl.evaluator.time", clock)


@scripts_where(lambda script: "exploration_rate" in vars(script))
def test_exploration_follows_the_seconds(script, a_second_a_step, monkeypatch):
    rates, rate = [], script.exploration_rate
    monkeypatch.setattr(script, "exploration_rate", lambda *given: rates.append(rate(*given)) or rates[-1])
    train(script, **on_probe(script, "Clock", length=9), total_timesteps=10**5, max_seconds=256, end_e=0.25)
    assert rates[-1] == pytest.approx(0.25)


def test_default_warm_up_takes_a_tenth_of_the_seconds(a_second_a_step):
    run_dir = train(
        dqn, **on_probe(dqn, "Clock", length=9), total_timesteps=10**6, learning_starts=None, max_seconds=400
    ).run_dir
    assert json.loads((run_dir / "config.json").read_bytes())["args"]["learning_starts"] == 40
    assert load(run_dir / "checkpoint.pt")["parts"]["optimizer"]["count"] == (400 - 40) // 8


@scripts_where(lambda script: has_flag(script, "learning_starts"))
def test_updates_begin_when_the_seconds_end_the_warm_up(script, a_second_a_step):
    settings = on_probe(script, "Clock", length=9) | {"total_timesteps": 10**6, "buffer_size": 1000, "eval_episodes": 0}
    run_dir = train(script, **settings, learning_starts=None, max_seconds=120).run_dir
    assert any(tag.startswith("losses/") for tag in charts(run_dir))


def test_seconds_give_the_run_that_as_many_steps_would(a_second_a_step, capsys):
    settings = on_probe(ppo, "Clock", length=9, bonus=1) | {"stop_at_return": 1e9, "gamma_warmup": 0}
    by_seconds = train(ppo, **settings, total_timesteps=10**9, max_seconds=1280)
    assert capsys.readouterr().err.count(" 00:00 left") == 1
    by_steps = train(ppo, **settings, total_timesteps=1280)
    torch.testing.assert_close(by_seconds.policy.state_dict(), by_steps.policy.state_dict())
    steps = [{step for step, _ in charts(run.run_dir)["eval/episodic_return"]} for run in (by_seconds, by_steps)]
    assert steps[0] == steps[1] == set(range(64, 1281, 64))


@pytest.mark.parametrize(
    ("score", "text"), [(0.02, "0.0200"), (-3e-7, "-3.00e-07"), (0, "0.00"), (12345.678, "12345.68")]
)
def test_score_keeps_its_digits(score, text):
    assert rounded(score) == text


def test_small_returns_are_printed(capsys):
    train(ppo, **on_probe(ppo, "Clock", length=2, scale=1e-4))
    out, err = capsys.readouterr()
    assert "return 0.00200," in err and "episodes: 0.00200" in out


@pytest.mark.parametrize("length", [3, 4])
def test_recording_of_the_same_class_with_other_arguments_is_named(length, capsys):
    task = {"env_id": "probes:Clock", "env_kwargs": {"actions": "discrete", "length": 3}}
    evals.evaluate(train(ppo, **task).run_dir, env_id="probes:Clock", eval_episodes=1, save_dataset="clock-v0")
    train(dqn, **task | {"env_kwargs": {"actions": "discrete", "length": length}}, dataset="clock-v0")
    assert ("not this run's environment" in capsys.readouterr().err) == (length != 3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("as_jpeg", [True, False])
def test_images_that_were_stored_as_jpeg_are_named(as_jpeg, capsys):
    spaces = {
        "observation_space": gym.spaces.Box(0, 255, (32, 32, 3), np.uint8),
        "action_space": gym.spaces.Discrete(2),
    }
    steps = {"actions": [0, 1], "rewards": [0, 0], "terminations": [False, True], "truncations": [False, False]}
    episode = EpisodeBuffer(observations=np.zeros((3, 32, 32, 3), np.uint8), **steps)
    minari.create_dataset_from_buffers("frames-v0", [episode], **spaces, jpeg_encoding=as_jpeg)
    bc.train(bc.Args(dataset="frames-v0", total_updates=1))
    assert ("stored as JPEG" in capsys.readouterr().err) == as_jpeg


class TwoAims(probes.Clock):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, np.array([reward, -1]), *rest


class Weighed(gym.RewardWrapper):
    def reward(self, reward):
        return reward @ [1, 2]


def test_vector_reward_is_refused_until_it_is_weighed(capsys):
    task = {"env_id": f"{__name__}:TwoAims", "env_kwargs": {"actions": "discrete", "length": 2}}
    assert solorl_command("check", *flags(ppo, **task)) == 1 and script_command(ppo, *flags(ppo, **task)) == 2
    out, err = capsys.readouterr()
    assert "weighted" in out and "weighted" in err and "Nothing found" not in out
    assert train(ppo, **task, env_wrapper=(f"{__name__}:Weighed",)).evaluation.mean == 16


def test_check_does_not_blame_a_game_for_the_change_of_seats(capsys):
    assert solorl_command("check", "--env-id", "game_probes:Bluff", "--max-episode-steps", 9) == 0
    assert "outlasts reset" not in " ".join(capsys.readouterr().out.split())


@needs_envpool
@pytest.mark.parametrize(("name", "backend"), [("LavaGapS5", "sync"), ("MemoryS7", "sync"), ("Empty-5x5", "envpool")])
def test_auto_leaves_envpool_where_it_would_hide_a_termination(name, backend):
    pytest.importorskip("minigrid")
    source = EnvConfig(f"MiniGrid-{name}-v0", obs_form="images")
    assert choose_backend(BackendRequest(solorl.Args(num_envs=4), source, source.example()))[0] == backend


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_copied_adam_goes_on_as_torchs_does(duplicate):
    def step(network, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := network(torch.ones(3)).square().sum()).backward()
            return loss

        loss = optimizer.step(closure)
        solorl.minimize(network(torch.ones(3)).sum(), optimizer, max_grad_norm=0.1)
        return loss.item()

    torch.manual_seed(0)
    theirs = copy.deepcopy(ours := torch.nn.Linear(3, 2))
    pair, reference = (ours, solorl.Adam(ours, lr=0.1)), (theirs, torch.optim.Adam(theirs.parameters(), lr=0.1))
    torch.optim.lr_scheduler.StepLR(pair[1], 9)
    assert step(*pair) == pytest.approx(step(*reference))
    before, copied = ours.weight.clone(), duplicate(pair)
    assert [step(*copied) for _ in range(3)] == pytest.approx([step(*reference) for _ in range(3)], rel=1e-3)
    assert ours.weight.equal(before)


@pytest.mark.parametrize("script", [ppo, flash_sac])
def test_discount_rises_from_a_horizon_of_ten_steps(script):
    args = script.Args(gamma=0.999, gamma_warmup=100)
    found = [script.discount(*at, args) for at in ((0, 0), (50, 0.01), (100, 0.02), (1, 0.375), (2, 0.75))]
    assert found == pytest.approx([0.9, 0.99, 0.999, 0.99, 0.999])
    undiscounted = script.Args(gamma=1.0, gamma_warmup=300)
    assert [script.discount(step, 0, undiscounted) for step in (0, 100, 300)] == pytest.approx([0.9, 0.99, 1])
    assert script.discount(0, 0, script.Args(gamma=0.5)) == 0.5
    assert script.discount(0, 0, script.Args(gamma=0.999, gamma_warmup=0)) == pytest.approx(0.999)


def test_continuous_ppos_horizon_starts_at_a_share_of_an_episode():
    args, always, rarely = ppo_continuous.Args(gamma=0.999, gamma_warmup=100), torch.ones(9), torch.arange(100) == 0
    discount, never = ppo_continuous.discount, 0 * always
    found = [discount(*at, always, 1, args) for at in ((0, 0), (50, 0.01), (100, 0.02), (1, 0.375), (2, 0.75))]
    assert found == pytest.approx([0.9, 0.99, 0.999, 0.99, 0.999])
    found = [discount(0, 0, *own, args) for own in ((rarely, 1000), (never, 0), (never, 1000), (never, 200))]
    assert found == pytest.approx([0.98, 0.999, 0.99, 0.95])
    undiscounted = ppo_continuous.Args(gamma=1.0, gamma_warmup=300)
    assert [discount(step, 0, always, 1, undiscounted) for step in (0, 100, 300)] == pytest.approx([0.9, 0.99, 1])
    assert discount(0, 0, always, 1, ppo_continuous.Args(gamma=0.5)) == 0.5
    assert discount(0, 0, always, 1, ppo_continuous.Args(gamma=0.999, gamma_warmup=0)) == pytest.approx(0.999)
