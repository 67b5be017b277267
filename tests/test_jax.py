"""The JAX backend keeps the contract. These need the three extras, which .ci/jax installs."""

import json
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from support import (
    SCRIPTS,
    action_kind,
    assert_shows_motion,
    by_path,
    charts,
    is_sample,
    make_envs,
    name_of,
    needs_cuda,
    plays_episodes,
    python,
    same_weights,
    scripts_where,
    sees_pixels,
    solorl_command,
    takes_pettingzoo,
    train,
)
from test_probes import learn

import evals
import solorl
from algos import ars, cem_rl, dqn, flash_sac, openes, pbt_ppo, ppo
from solorl.envs.make import EnvConfig
from solorl.schema import schema_of
from solorl.seeding import Stream, derive_seed

gymnax = pytest.importorskip("gymnax")
pytest.importorskip("mujoco_playground")

pytestmark = pytest.mark.filterwarnings("ignore:.*(infinity|symmetric|unconventional|JAXopt|not actively)")
CLOCK = {"env_id": "jax_probes:gymnax/Clock", "env_backend": "auto"}
slow = pytest.mark.slow


def fits(script):
    return not (sees_pixels(script) or takes_pettingzoo(script))


def zeros(envs):
    return torch.zeros(envs.num_envs, 1, dtype=torch.int64)


def check_ending(script, library, real_ending):
    kwargs = {"real_ending": real_ending} | ({"actions": action_kind(script)} if library == "gymnax" else {})
    settings = {"env_id": f"jax_probes:{library}/Fork", "env_kwargs": kwargs, "max_episode_steps": 1}
    result = learn(script, env_backend="jax", **settings)
    env = evals.make_env(result.run_dir)
    action = solorl.Player(result.policy, env)(np.float32([1, 0, 0]), {}).mean()
    high = action if library == "gymnax" else (action + 1) / 2
    assert high < 0.25 if real_ending else high > 0.75, "wrong turn at the fork"


@pytest.mark.parametrize("real_ending", [False, True], ids=["time_limit", "ending_on_the_limit"])
@pytest.mark.parametrize(
    ("script", "library"),
    [
        pytest.param(s, library, id=f"{name_of(s)}-{library}", marks=[] if is_sample(s) else [slow])
        for s in SCRIPTS
        for library in ["gymnax", *["brax", "playground"] * (name_of(s) == "ppo_continuous")]
        if fits(s) and not plays_episodes(s)
    ],
)
def test_only_a_time_limit_bootstraps_and_from_the_true_last_observation(script, library, real_ending):
    check_ending(script, library, real_ending)


def test_that_probe_catches_a_lost_last_observation(monkeypatch):
    from solorl.integrations.jax_vector import Batch

    stepped = Batch._stepped
    monkeypatch.setattr(Batch, "_stepped", lambda batch, shown, _, *rest: stepped(batch, shown, shown, *rest))
    with pytest.raises(AssertionError, match="wrong turn"):
        check_ending(dqn, "gymnax", real_ending=False)


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("gymnax/CartPole-v1", {}),
        ("gymnax/Breakout-MinAtar", {}),
        ("gymnax/FrozenLake-misc", {}),
        ("jax_probes:gymnax/Parts", {}),
        ("brax/inverted_pendulum", {"backend": "positional", "action_repeat": 2}),
        ("playground/CartpoleBalance", {}),
        pytest.param("brax/hopper", {}, marks=slow),
    ],
)
def test_backend_plays_as_a_plain_loop_over_one_copy(env_id, kwargs):
    settings, steps = {"env_id": env_id, "env_kwargs": kwargs, "max_episode_steps": 12}, []
    args = ppo.Args(**settings, num_envs=3, eval_episodes=0, save_model=False, seed=5)
    env = EnvConfig.of(args, "images").make()
    env.action_space.seed(0)
    script = solorl.Script(globals(), "ppo", ["discrete", "continuous"], images=True)
    with solorl.Run(args, script=script) as run:
        run.keep(torch.nn.Identity())
        first = run.envs.reset()
        for _ in range(40):
            actions = np.array([env.action_space.sample() for _ in range(3)])
            steps.append((actions, run.envs.step(torch.tensor(actions).reshape(3, -1))))

    def assert_shows(rows, obs):
        for name, field in by_path({"obs": schema_of(env).encode(obs)}).items():
            np.testing.assert_allclose(by_path({"obs": rows})[name][i], field, atol=5e-3, rtol=1e-3)

    episodes = []
    for i in range(3):
        obs, total = env.reset(seed=derive_seed(5, Stream.TRAINING, 0, i))[0], 0
        assert_shows(first, obs)
        for t, (actions, step) in enumerate(steps):
            obs, reward, *endings, _ = env.step(actions[i])
            assert_shows(step.reached_obs, obs)
            assert (
                step.reward[i] == pytest.approx(reward, abs=5e-3) and [step.terminated[i], step.truncated[i]] == endings
            )
            assert (step.reset_info[i] is not None) == any(endings)
            total += reward
            if any(endings):
                episodes.append((3 * t + i + 1, total))
                obs, total = env.reset()[0], 0
            assert_shows(step.obs, obs)
    np.testing.assert_allclose(charts(run.dir)["charts/episodic_return"], sorted(episodes), atol=0.02)
    check_env(env.unwrapped, skip_render_check=True)


def test_one_copy_plays_as_gymnaxs_own_step():
    import jax

    env, (theirs, params) = EnvConfig("gymnax/CartPole-v1").make(), gymnax.make("CartPole-v1")
    env.reset(seed=0)
    state, terminated = env.unwrapped._position.state, False
    while not terminated:
        _, state, *expected, info = theirs.step(jax.random.key(0), state, 1, params)
        obs, reward, terminated, truncated, _ = env.step(1)
        assert [reward, terminated, truncated] == expected and obs == pytest.approx(info["final_observation"])
    assert env.spec.max_episode_steps == 500


@pytest.mark.parametrize("env_id", ["jax_probes:gymnax/Clock", "playground/CartpoleBalance"])
def test_every_episode_has_a_fresh_start(env_id):
    with make_envs(env_id=env_id, num_envs=3, max_episode_steps=1) as envs:
        starts = [envs.reset(), *(envs.step(zeros(envs)).obs for _ in range(5)), envs.reset()]
    assert len(torch.cat(starts).unique(dim=0)) == 21


# MNIST is downloaded.
@slow
@pytest.mark.parametrize("name", [name for name in gymnax.registered_envs if "-" in name and "MNIST" not in name])
def test_every_gymnax_task_trains(name):
    from algos import ppo_lstm

    result = train(ppo_lstm, env_id=f"gymnax/{name}", env_backend="auto", read_as=["hwc"] * ("Seaquest" in name))
    assert evals.evaluate(result.run_dir, eval_episodes=2) == result.evaluation


@scripts_where(fits)
def test_script_trains_and_reloads_and_resumes(script):
    env_id = "gymnax/Pendulum-v1" if action_kind(script) == "continuous" else "gymnax/CartPole-v1"
    result = train(script, env_id=env_id, env_backend="auto", run_dir="run")
    assert json.loads(Path("run/config.json").read_text())["env_backend"] == (
        "sync" if script.SCRIPT.calls_envs else "jax"
    )
    assert evals.evaluate("run", eval_episodes=2) == result.evaluation
    if is_sample(script):
        script.train(script.Args(resume="run", total_timesteps=512))
        assert charts("run")["charts/episodic_return"][-1][0] > 400


@pytest.mark.parametrize("script", [ppo, flash_sac], ids=name_of)
def test_seeds_reproduce_and_sync_trains_the_same_weights(script):
    settings = CLOCK | {"env_kwargs": {"actions": action_kind(script), "length": 5}, "eval_episodes": 0}
    for run_dir, more in {"first": {}, "sync": {"env_backend": "sync"}, "other": {"seed": 2}}.items():
        train(script, **settings | more, run_dir=run_dir)
    assert same_weights("first", "sync") and not same_weights("first", "other")
    assert charts("first")["charts/episodic_return"] == charts("sync")["charts/episodic_return"]


@pytest.mark.parametrize(("members", "copies"), [(4, 4), (7, 3), (2, 4)])
def test_each_member_plays_one_whole_episode_with_its_own_actions(members, copies):
    kwargs, own = {"actions": "continuous", "length": 2}, torch.arange(members)[:, None] / 10
    with make_envs(**CLOCK, env_kwargs=kwargs, num_envs=copies, max_episode_steps=9, run_dir="run") as envs:
        envs.reset()
        generations = [
            solorl.play_episodes(envs, members, lambda obs: own + obs[:, :1] / 100, torch.clone) for _ in "12"
        ]
    for played in generations:
        steps = played.transitions
        assert torch.equal(played.returns, 10.0 * played.lengths) and steps.terminated.sum() == members
        assert torch.equal(steps.next_obs[:, 2:], steps.action) and (steps.obs[:, 0] == 0).sum() == members
        player = (steps.action[:, 0] - steps.obs[:, 0] / 100).mul(10).round().long()
        assert torch.equal(player.bincount(), played.lengths)
    points = charts("run")["charts/episodic_return"]
    assert len(points) == 2 * members and points[-1][0] == sum(played.lengths.sum() for played in generations)


def test_step_shares_memory_and_reads_nothing_back(monkeypatch):
    import jax

    with make_envs(**CLOCK, num_envs=4, max_episode_steps=2, run_dir="run") as envs:
        envs.reset()
        envs.step(zeros(envs))
        with monkeypatch.context() as patch:
            array, given, from_dlpack = type(jax.numpy.zeros(1)), [], torch.from_dlpack
            for kind, name in ((torch.Tensor, "tolist"), (torch.Tensor, "item"), (array, "_value"), (np, "asarray")):
                patch.setattr(kind, name, property(lambda _: pytest.fail("a value was read back")))
            patch.setattr(envs._backend, "_to_tensor", lambda x: given.append(x) or from_dlpack(x))
            step = envs.step(torch.zeros(4, 2, requires_grad=True)[:, :1])
        assert step.obs.data_ptr() in [array.unsafe_buffer_pointer() for array in given]
        for tensor in (step.obs, step.reached_obs, step.reward, step.truncated):
            tensor.zero_()  # which must reach neither the simulator nor the charts
        assert envs.step(zeros(envs)).obs[:, 1].all()
    assert charts("run")["charts/episodic_return"] == [(step, 20) for step in range(5, 9)]


def test_jax_is_told_to_leave_gpu_memory_to_torch(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    code = """if True:
        import os, jax._src.xla_bridge as bridge
        backends = bridge.backends
        bridge.backends = lambda: print(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE")) or backends()
        from solorl.envs.make import EnvConfig
        EnvConfig("jax_probes:gymnax/Clock").make()
    """
    assert {"false"} == {line for line in python("-c", code).stdout.splitlines() if " " not in line}


@needs_cuda
def test_tensors_are_on_the_gpu():
    with make_envs(**CLOCK, num_envs=4, device="cuda") as envs:
        assert envs.reset().is_cuda and envs.step(zeros(envs).cuda()).reward.is_cuda


@pytest.mark.parametrize(("spoils", "what"), [("obs", "observation"), ("reward", "reward")])
def test_nan_is_blamed_on_its_step_and_is_never_saved(spoils, what):
    with pytest.raises(solorl.NonFiniteError, match=f"At step 9, the {what} from environment 0"):
        train(ppo, **CLOCK, env_kwargs={"spoils": spoils}, run_dir="run", checkpoint_seconds=0)
    with pytest.raises(solorl.NonFiniteError, match="At step 9"):
        train(ppo, **CLOCK, env_kwargs={"spoils": spoils}, run_dir="kept", eval_interval=64, keep_models=True)
    assert not list(Path().rglob("*.pt"))


def test_action_outside_the_space_stops_the_run():
    with pytest.raises(solorl.NonFiniteError, match="action for environment 1"), make_envs(**CLOCK, num_envs=2) as envs:
        envs.reset()
        envs.step(torch.tensor([[0], [2]]))


@pytest.mark.parametrize("script", [ppo, ars], ids=name_of)
def test_infos_are_charted(script):
    train(script, **CLOCK, env_kwargs={"length": 2}, log_info=["start"], run_dir="run")
    found = charts("run")
    assert [2 + (start > 0.5) for _, start in found["info/start"]] == [n for _, n in found["charts/episodic_length"]]


def test_infos_are_reduced_over_episodes():
    train(ppo, **CLOCK, env_kwargs={"length": 2}, log_info=["start", "start:sum"], run_dir="run")
    starts, sums, lengths = (
        np.array(charts("run")[tag])[:, 1] for tag in ("info/start", "info/start:sum", "charts/episodic_length")
    )
    assert sums == pytest.approx(starts * lengths, rel=1e-5)


@pytest.mark.parametrize(("read_as", "size"), [((), 2), (("privileged_state=vector",), 7)])
def test_playgrounds_robot_keeps_its_secret_and_may_end_on_nan(read_as, size):
    env_id = "jax_probes:playground/Robot"
    result = train(flash_sac, env_id=env_id, env_backend="jax", read_as=read_as)
    assert result.policy.normalizer.mean.shape == (size,) and result.evaluation.returns == [3, 3]
    assert {total for _, total in charts(result.run_dir)["charts/episodic_return"]} == {3}
    assert evals.evaluate(result.run_dir, eval_episodes=2) == result.evaluation


def test_physics_multiplies_in_float32():
    import jax

    simulator = EnvConfig("jax_probes:playground/Robot").make().unwrapped._simulator
    position, _ = simulator.reset(key := jax.random.PRNGKey(0))
    traces = jax.make_jaxpr(simulator.reset)(key), jax.make_jaxpr(simulator.step)(position, np.zeros(1))
    assert all("HIGHEST" in str(trace) for trace in traces)


def test_wrappers_fall_back_to_one_copy_at_a_time(capsys):
    train(ppo, **CLOCK, env_wrapper=["gymnasium.wrappers:FlattenObservation"])
    assert "on sync (--env-wrapper cannot reach" in capsys.readouterr().err


def test_arguments_set_parameters_and_the_time_limit():
    source = EnvConfig("gymnax/CartPole-v1", {"force_mag": 0.0, "gravity": 0.0, "max_steps_in_episode": 7})
    with closing(source.make()) as env:
        assert env.reset(seed=0)[0][1] == pytest.approx(env.step(1)[0][1], abs=1e-5)
    assert source.spec().max_episode_steps == 7
    assert EnvConfig("gymnax/DeepSea-bsuite", {"size": 12}).spec().max_episode_steps == 12


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_id": "gymnax/Cartpole-v1"}, "Did you mean CartPole-v1"),
        ({"env_id": "brax/Hopper"}, "Did you mean hopper"),
        ({"env_id": "playground/Nothing"}, "It has AcrobotSwingup"),
        ({"env_id": "gymnax/CartPole-v1", "env_kwargs": {"gravty": 1}}, "cannot take .'gravty'"),
        ({"env_id": "gymnax/CartPole-v1", "env_kwargs": {"gravity": "x"}}, "cannot take .'gravity'"),
        ({"env_id": "gymnax/CartPole-v1", "env_kwargs": {"max_steps_in_episode": 0}}, "cannot be 0"),
        ({"env_id": "playground/CartpoleBalance", "env_kwargs": {"nope": 1}}, "cannot take .'nope'"),
        ({"env_id": "brax/hopper", "env_kwargs": {"backend": "nope"}}, "cannot take .'backend'"),
        ({"env_id": "gymnax/CartPole-v1", "reset_options": {"low": 0}}, "takes no --reset-options"),
        ({"env_id": "gymnax/CartPole-v1", "capture_video": True}, "needs the render mode"),
        ({"env_id": "CartPole-v1"}, "is not gymnax/NAME"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(solorl.UserError, match=message):
        train(ppo, env_backend="jax", **settings)
    assert not any(Path().iterdir())


def test_check_times_the_backend(capsys):
    assert not solorl_command("check", "--env-id", "gymnax/CartPole-v1")
    assert re.search(r"jax +\d", capsys.readouterr().out)


@slow
@pytest.mark.parametrize("env_id", ["brax/reacher", "playground/CartpoleSwingup"])
def test_video(env_id):
    words = ["--env-id", env_id, "--total-timesteps", 1, "--max-episode-steps", 10, "--eval-episodes", 1]
    python("-m", "algos.ars", *words, "--capture-video", "--run-dir", "run")
    assert_shows_motion(next(Path("run/videos").iterdir()), 11)


@slow
@pytest.mark.parametrize(
    ("script", "settings", "floor"),
    [
        (pbt_ppo, {"env_id": "gymnax/CartPole-v1", "strategy": "cso", "total_timesteps": 600_000}, 475),
        (openes, {"env_id": "gymnax/CartPole-v1", "total_timesteps": 500_000}, 475),
        (ars, {"env_id": "gymnax/CartPole-v1", "total_timesteps": 500_000}, 475),
        (cem_rl, {"env_id": "gymnax/Pendulum-v1", "total_timesteps": 30_000}, -250),
    ],
    ids=["pbt_ppo", "openes", "ars", "cem_rl"],
)
def test_populations_learn(script, settings, floor):
    assert script.train(script.Args(**settings)).evaluation.mean > floor
