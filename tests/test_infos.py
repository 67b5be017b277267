"""Seeds, options and infos on every backend, the native one included, and wrappers and factories."""

import json
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from gymnasium.vector import AutoresetMode
from support import (
    charts,
    evals_command,
    flags,
    make_envs,
    needs_envpool,
    on_probe,
    python,
    script_command,
    train,
    words_of,
)
from test_envs import choose_backend, push
from test_probes import check_ending, learn

import evals
import solorl
from algos import dqn, ppo, ppo_continuous
from solorl.envs.make import EnvConfig

MODES = [mode.value for mode in AutoresetMode]
UNEVEN = {
    "sync": {"env_id": "vector_probes:Uneven-v0", "env_backend": "sync"},
    "async": {"env_id": "vector_probes:Uneven-v0", "env_backend": "async", "env_workers": 2},
    **{mode: {"env_id": f"vector_probes:Uneven{mode}-v0", "env_backend": "native"} for mode in MODES},
    **{f"one_{mode}": {"env_id": f"vector_probes:OnlyUneven{mode}-v0", "env_backend": "sync"} for mode in MODES},
}


@pytest.mark.thorough
@pytest.mark.parametrize("backend", UNEVEN)
def test_each_info_stays_with_its_transition_or_its_new_episode(backend):
    """Uneven observes [step, episode, start], and repeats that in its info. All is read only after the run."""
    with make_envs(**UNEVEN[backend], num_envs=3, max_episode_steps=3, log_info="is_success", run_dir="run") as envs:
        obs, first_infos = envs.reset(), envs.reset_info
        steps = [push(envs) for _ in range(40)]
    assert [(info["from_reset"], info["seen"].tolist()) for info in first_infos] == [(True, x) for x in obs.tolist()]
    lengths = []
    for step in steps:
        assert torch.equal(step.reached_obs, obs + torch.tensor([1, 0, 0])) and (step.reward == 10).all()
        for i, (info, reset_info) in enumerate(zip(step.info, step.reset_info, strict=True)):
            time, _, start = step.reached_obs[i].tolist()
            assert not info["from_reset"] and info["seen"].tolist() == step.reached_obs[i].tolist()
            assert step.terminated[i] == (time == 1 + int(4 * start))
            assert step.truncated[i] == (time == 3)
            if step.terminated[i] or step.truncated[i]:
                assert reset_info["from_reset"] and reset_info["seen"].tolist() == step.obs[i].tolist()
                assert step.obs[i, 0] == 0
                lengths.append(time)
            else:
                assert reset_info is None and torch.equal(step.obs[i], step.reached_obs[i])
        obs = step.obs
    points = {tag: [value for _, value in series] for tag, series in charts("run").items()}
    assert points["charts/episodic_length"] == lengths and set(lengths) == {1, 2, 3}
    assert points["charts/episodic_return"] == [10 * length for length in lengths]
    assert points["info/is_success"] == [length > 2 for length in lengths]


@pytest.mark.thorough
@pytest.mark.parametrize("mode", MODES)
def test_native_backend_bootstraps_from_the_true_last_observation(mode, monkeypatch):
    settings = {"env_id": f"vector_probes:Fork{mode}-v0", "env_backend": "native"}
    monkeypatch.setattr("test_probes.on_probe", lambda *given, **kwargs: on_probe(*given, **kwargs) | settings)
    for real_ending in (False, True):
        check_ending(ppo, real_ending, time_limit=True)


@pytest.mark.parametrize("copies", [True, False])
def test_overwritten_last_observation_gets_a_warning(copies, capsys):
    settings = on_probe(ppo, "Fork", real_ending=True, copies=copies) | {"env_id": "vector_probes:OnlyForkSameStep-v0"}
    train(ppo, **settings, env_backend="native")
    assert ("always equals the next start" in capsys.readouterr().err) != copies


@pytest.mark.thorough
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("where", ["info", "obs"])
def test_native_backend_keeps_to_masks(mode, where):
    settings = on_probe(dqn, "Locks", where=where, uneven=True) | {"env_id": f"vector_probes:OnlyLocks{mode}-v0"}
    result = learn(dqn, **settings, env_backend="auto", total_timesteps=640, eval_episodes=5)
    assert json.loads((result.run_dir / "config.json").read_text())["env_backend"] == (
        "sync" if mode == "NextStep" else "native"
    )
    assert result.evaluation.returns == result.evaluation.lengths


def test_next_step_vector_class_gives_way_to_sync_and_its_real_transitions(capsys):
    oracle, seen = gym.make("CartPole-v1").unwrapped, []
    for _ in range(2):
        with make_envs(env_backend="native", num_envs=5) as envs:
            obs = envs.reset()
            for _ in range(60):
                step = push(envs)
                for i in range(5):
                    oracle.reset()
                    oracle.state = obs[i].double().numpy()
                    reached, *rest = oracle.step(1)[:3]
                    assert step.reached_obs[i].tolist() == pytest.approx(reached, abs=1e-5)
                    assert [step.reward[i], step.terminated[i]] == rest
                obs = step.obs
        seen.append(obs)
    assert torch.equal(*seen) and "on sync (its vector class resets on the next step" in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["sync", "async"])
def test_each_environment_keeps_its_own_reset_options(backend):
    settings = on_probe(ppo, "Clock", length=1) | {"reset_options": [{"start": 7}, {"start": 8}, {"start": 9}]}
    with make_envs(**settings, env_backend=backend, env_workers=2, num_envs=3) as envs:
        assert envs.reset()[:, 2].tolist() == push(envs).obs[:, 2].tolist() == [7, 8, 9]


@pytest.mark.thorough
def test_evaluation_takes_the_options_in_turn_and_reports_infos(capsys):
    settings = UNEVEN["sync"] | {"reset_options": '[{"start": 0}, {"start": 0.9}]', "num_envs": 2, "eval_episodes": 4}
    words = [*flags(ppo, **settings, run_dir="run"), "--log-info", "is_success", "--log-info=missing"]
    assert script_command(ppo, *words) == 0
    said = capsys.readouterr()
    assert "Mean is_success at the last step over 4 of 4 episodes: 0.5" in said.out
    assert "no finite missing, so it is left out. Its last info has: from_reset, is_success, seen" in said.err
    assert charts("run")["eval/info/is_success"] == [(256, 0.5)]
    words = "--model-path", "run", "--env-id", settings["env_id"], "--eval-episodes", 3, "--json"
    result = json.loads(python("-m", "evals", *words).stdout)
    assert result["lengths"] == [1, 4, 1] and result["infos"] == {"is_success": [0, 1, 0], "missing": [None] * 3}
    assert script_command(ppo, "--resume", "run", "--total-timesteps", 320) == 0


@pytest.mark.thorough
@needs_envpool
def test_envpool_passes_on_the_entries_that_gymnasium_has_too():
    settings = {"env_id": "Hopper-v5", "log_info": "x_position", "env_backend": "auto"}
    run_dir = train(ppo_continuous, **settings).run_dir
    assert json.loads((run_dir / "config.json").read_text())["env_backend"] == "envpool"
    assert len(charts(run_dir)["info/x_position"]) == len(charts(run_dir)["charts/episodic_return"])
    assert choose_backend(ppo_continuous.Args(env_id="Hopper-v5", log_info="reward_ctrl"))[0] == "sync"


@pytest.mark.thorough
def test_wrappers_apply_in_order_everywhere_and_run_on_reload_only_when_named(capsys):
    Path("my_wrappers.py").write_text(
        "import gymnasium as gym\n"
        "def bonus(env, amount):\n    return gym.wrappers.TransformReward(env, lambda reward: reward + amount)"
    )
    words = ["--env-wrapper", "gymnasium.wrappers:ClipReward", '{"max_reward": 2}']
    words += ["--env-wrapper", 'my_wrappers:bonus{"amount": 5}']
    settings = flags(ppo, **on_probe(ppo, "Clock", length=3), env_backend="async", env_workers=1, run_dir="run")
    assert script_command(ppo, *words, *settings) == 0
    printed = words_of(capsys.readouterr().out.splitlines()[-1])
    assert {value for _, value in charts("run")["charts/episodic_return"]} == {21}

    assert evals_command("--model-path", "run") == 2
    assert words_of(capsys.readouterr().err.split("add: ")[1]) == printed[5:]
    assert evals_command(*printed[3:]) == 0
    assert "21.00" in capsys.readouterr().out
    assert evals_command("--model-path", "run", "--env-wrapper") == 0
    assert "30.00" in (said := capsys.readouterr()).out and "trained with other wrappers" in said.err


def normalised():
    return gym.wrappers.ClipReward(gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")), 0, 1)


def test_factory_gets_its_own_argument_named_max_episode_steps():
    kwargs = {"id": "Pendulum-v1", "max_episode_steps": 3}
    assert EnvConfig("gymnasium:make", kwargs).make().spec.max_episode_steps == 3


def test_class_or_function_needs_no_registration_and_runs_on_reload_only_when_named():
    result = train(ppo, **on_probe(ppo, "Clock") | {"env_id": "probes:Clock", "max_episode_steps": 3})
    with pytest.raises(solorl.UserError, match="add: --env-id probes:Clock"):
        evals.evaluate(result.run_dir)
    assert evals.evaluate(result.run_dir, env_id="probes:Clock", eval_episodes=2).lengths == [3, 3]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--reset-options [{},{}]", "Add --num-envs 2"),
        ("--reset-options [1]", "expected a JSON object"),
        ('--reset-options {"low":0} --env-backend native', "--reset-options cannot reach"),
        ("--env-id Acrobot-v1 --env-backend native", "registers no vector_entry_point"),
        (
            '--env-id vector_probes:Endless-v0 --env-kwargs {"actions":"discrete"} --max-episode-steps 3 '
            "--env-backend native --run-dir run",
            "ran past the max_episode_steps",
        ),
        ("--log-info is_success --env-backend envpool", "envpool's info has no is_success"),
        ("--env-id vector_probes:Uneven-v0 --log-info seen --run-dir run", "a number or a boolean"),
        ("--env-wrapper gymnasium.wrappers:TimeAwareObservation --env-backend envpool", "needs gymnasium"),
        ("--env-wrapper ClipAction", "takes module:Class"),
        ("--env-wrapper gymnasium.wrappers:Nothing", "has no class or function Nothing"),
        ("--env-wrapper gymnasium.wrappers:FrameStackObservation", "'stack_size'"),
        ("--env-wrapper gymnasium.wrappers:FrameStackObservation {stack_size:4}", "takes JSON"),
        ("--env-wrapper gymnasium.wrappers:NormalizeObservation", "running statistics"),
        ("--env-id test_infos:normalised", "Remove NormalizeObservation from"),
        ("--env-id pip.__main__.x:A-v0", "not a module's name"),
        ("--env-id os:getcwd", "gave a str"),
    ],
)
def test_mistake_gets_a_message_and_leaves_nothing(line, message, capsys):
    assert script_command(ppo, *line.split()) == 2
    assert message in " ".join(capsys.readouterr().err.replace("│", "").split())
    assert not list(Path().iterdir())
