"""PettingZoo environments, and mappo.py on them."""

import json
from pathlib import Path

import pytest
import team_probes
import torch
from support import charts, final_evaluation, flags, make_envs, python, same_weights, script_command, train
from test_probes import learn

import evals
import solorl
from algos import mappo, ppo

SHIFTS = {"env_id": "team_probes", "max_episode_steps": None}


def play_shifts(steps, **settings):
    with make_envs(solorl.TeamArgs, **SHIFTS | settings, num_envs=1) as envs:
        obs, transitions = envs.reset(), []
        for _ in range(steps):
            step = envs.step(action := torch.zeros(1, 4, 1))
            transitions.append(step.transition(obs, action))
            obs = step.obs
    return solorl.stack(transitions)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["sync", "async"])
def test_agents_that_leave_and_join(backend):
    seen = play_shifts(6, env_backend=backend)
    assert seen.present[:, 0].T.tolist() == [[1, 1, 0, 0, 0, 1], [1] * 6, [0, 0, 0, 1, 1, 0], [0] * 6]
    assert seen.reward[:, 0].T.tolist() == [[1, 1, 0, 0, 0, 1], [10] * 6, [0, 0, 0, 100, 100, 0], [0] * 6]
    assert (seen.terminated & seen.present).nonzero().tolist() == [[1, 0, 0]] and seen.terminated[~seen.present].all()
    assert seen.truncated.nonzero().tolist() == [[4, 0, 1], [4, 0, 2]]
    assert seen.obs[3, 0, 2].tolist() == [3, 1] and seen.next_obs[4, 0, 2].tolist() == [5, 1]
    assert seen.state[:, 0, 0].tolist() == [0, 1, 2, 3, 4, 0] and seen.next_state[4, 0].tolist() == [5, -5]


def test_without_state_the_observations_are_joined():
    assert play_shifts(1, env_kwargs={"has_state": False}).next_state.flatten().tolist() == [1, 1, 1, 1, 0, 0, 0, 0]


def test_time_limit_truncates_those_who_have_not_terminated():
    seen = play_shifts(3, max_episode_steps=2)
    assert seen.truncated.nonzero().tolist() == [[1, 0, 1]] and seen.state[2, 0, 0] == 0


def test_charts_and_evaluation_give_each_agents_return_and_their_mean():
    result = train(mappo, **SHIFTS, log_info="left_at")
    points = {tag: {value for _, value in series} for tag, series in charts(result.run_dir).items()}
    returns = {tag.split("/")[1]: values for tag, values in points.items() if tag.startswith("agents/")}
    assert returns == {"early": {2}, "steady": {50}, "late": {1200}}
    assert [*points["charts/episodic_return"], *result.evaluation.returns] == pytest.approx([1252 / 3] * 3)
    assert points["info/left_at"] == {4} and result.evaluation.infos == {"left_at": [4, 4]}


def test_gaps_do_not_enter_training(monkeypatch):
    train(mappo, **SHIFTS, run_dir="clean")
    collect = mappo.collect

    def with_rubbish_in_the_gaps(*given):
        rollout, obs = collect(*given)
        gaps = ~rollout.present
        rollout.obs[gaps], rollout.next_obs[gaps], rollout.action[gaps], rollout.reward[gaps] = 7, -7, 1, 1e4
        return rollout, obs

    monkeypatch.setattr(mappo, "collect", with_rubbish_in_the_gaps)
    train(mappo, **SHIFTS, run_dir="rubbish")
    assert same_weights("clean", "rubbish")


@pytest.mark.thorough
def test_async_trains_to_the_same_weights_as_sync():
    for backend in ("sync", "async"):
        train(mappo, env_id="mpe2.simple_speaker_listener_v4", env_backend=backend, env_workers=2, run_dir=backend)
    assert same_weights("sync", "async")


@pytest.mark.thorough
def test_agents_with_other_spaces_get_their_own_networks_and_all_learn():
    result = learn(mappo, env_id="team_probes:Mixed-v0", total_timesteps=5000)
    assert [group.rows.tolist() for group in result.policy.groups] == [[0, 3], [1], [2]]
    assert min(evals.evaluate(result.run_dir, eval_episodes=12).returns) > 0.93


@pytest.mark.thorough
@pytest.mark.parametrize("centralised", [True, False])
def test_an_id_tells_agents_apart_and_only_the_central_critic_sees_the_state(centralised):
    result = learn(mappo, env_id="team_probes:Roles-v0", centralised_critic=centralised, checkpoint_seconds=0)
    assert set(evals.evaluate(result.run_dir, eval_episodes=12).returns) == {1, 11}
    unexplained = charts(result.run_dir)["losses/value_loss"][-1][1]
    assert unexplained < 0.05 if centralised else unexplained > 0.8


@pytest.mark.thorough
def test_each_agent_keeps_to_its_own_mask():
    assert learn(mappo, env_id="team_probes:Locked-v0", eval_episodes=10).evaluation.returns == [2] * 10


def test_masks_outlive_a_wrapper_that_flattens_observations():
    result = train(mappo, env_id="team_probes:Locked-v0", env_wrapper="team_probes:Flattened")
    assert result.evaluation.lengths == [2, 2]


def test_variable_named_state_is_not_called(monkeypatch):
    monkeypatch.setattr(team_probes.Shifts, "state", {}, raising=False)
    assert play_shifts(1, env_kwargs={"has_state": False}).state.shape == (1, 1, 8)


@pytest.mark.parametrize(
    "method", [lambda _: {0: [0, 1], 1: [1, 0]}, lambda _: [[0, 1], [1, 0]], lambda _, agent: [agent, 1 - agent]]
)
def test_masks_from_a_method(method, monkeypatch):
    monkeypatch.setattr(team_probes.Roles, "action_masks", method, raising=False)
    points = charts(train(mappo, env_id="team_probes:Roles-v0").run_dir)
    assert {value for _, value in points["charts/episodic_return"]} == {0, 10}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    [
        {"env_id": "mpe2.simple_spread_v4", "env_kwargs": {"continuous_actions": True}},
        {"env_id": "mpe/simple_spread-v4"},
        {"env_id": "mpe/simple_spread_v4"},
        {"env_id": "mpe2.simple_spread_v4:env"},
        {"env_id": "team_probes:Turns-v0", "env_kwargs": {"parallelizable": True}},
    ],
)
def test_ways_to_name_an_environment(settings):
    result = train(mappo, **settings, total_timesteps=64)
    assert evals.evaluate(result.run_dir, env_id=settings["env_id"], eval_episodes=2) == result.evaluation


@pytest.mark.thorough
def test_module_id_reloads_from_the_command_line():
    train(mappo, env_id="mpe2.simple_spread_v4", total_timesteps=64, run_dir="run")
    done = python("-m", "evals", "--model-path", "run", "--eval-episodes", 2, "--json")
    assert json.loads(done.stdout) == final_evaluation("run")


def test_nan_names_the_agent(monkeypatch):
    step = team_probes.Shifts.step

    def spoiled(env, actions):
        obs, *rest = step(env, actions)
        return obs | {"steady": [0, float("nan")]}, *rest

    monkeypatch.setattr(team_probes.Shifts, "step", spoiled)
    with pytest.raises(solorl.NonFiniteError, match="nan in entry 1 for steady"):
        train(mappo, **SHIFTS)


@pytest.mark.parametrize(
    ("script", "settings", "message"),
    [
        (mappo, {"env_id": "team_probes:Turns-v0", "env_kwargs": {"parallelizable": False}}, "is turn-based"),
        (mappo, {"env_id": "CartPole-v1"}, "has one agent"),
        (mappo, {"env_id": "mpe/simple_sprad-v4"}, "Did you mean mpe/simple_spread-v4"),
        (mappo, {"env_id": "probes"}, "has no parallel_env"),
        (mappo, {"env_id": "team_probes", "env_kwargs": {"size": 1}}, "takes no argument 'size'"),
        (mappo, {"env_id": "team_probes", "env_backend": "native"}, "no vector_entry_point"),
        (ppo, {"env_id": "mpe2.simple_spread_v4"}, "Use mappo.py"),
    ],
)
def test_mistake_gets_a_message_and_leaves_nothing(script, settings, message, capsys):
    assert script_command(script, *flags(script, **settings)) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())
