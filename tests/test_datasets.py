"""Recorded data is read as online training would have seen it, or is refused by name."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from data_probes import folder_of, played, record, write
from probes import ACTIONS, OBSERVATIONS
from support import (
    by_path,
    evals_command,
    flags,
    has_flag,
    load,
    name_of,
    on_probe,
    script_command,
    scripts_where,
    sees_rows,
    standard_env,
    train,
)

import evals
import solorl
from algos import bc, dqn, dqn_atari, flash_sac, ppo, rainbow_atari, sac, td3, td3_bc
from solorl.schema import schema_of

QUICK = {"total_updates": 4, "hidden_size": 8, "batch_size": 8, "eval_episodes": 1}


def loaded(name, **settings):
    with solorl.OfflineRun(bc.Args(dataset=name, **settings), script=bc.SCRIPT) as run:
        return run.dataset


def cloned(name, **settings):
    return bc.train(bc.Args(dataset=name, **QUICK | settings))


def refusal(name, **settings):
    with pytest.raises(solorl.UserError) as error:
        cloned(name, **settings)
    assert not Path("runs").exists()
    return str(error.value)


def row(columns, t):
    if isinstance(columns, dict):
        return {key: row(part, t) for key, part in columns.items()}
    return tuple(row(part, t) for part in columns) if isinstance(columns, tuple) else columns[t]


@pytest.mark.parametrize(
    ("actions", "observations"), [*((a, "box") for a in ACTIONS), *(("discrete", o) for o in OBSERVATIONS)]
)
def test_steps_are_what_training_would_give(actions, observations):
    env = gym.make("probes:Cue-v0", actions=actions, observations=observations, disable_env_checker=True)
    episodes = list(played(env, 6))
    data = loaded(write("test/data-v0", episodes, env, names_env=False))
    (batch,), schema = data.batches(), schema_of(env)
    np.testing.assert_array_equal(batch.obs, [schema.encode(row(e["observations"], 0)) for e in episodes])
    taken = schema.decode(solorl.ActionDistribution(data.spaces).to_bounds(batch.action).numpy())
    np.testing.assert_allclose(taken, [e["actions"][0] for e in episodes], atol=1e-5)
    assert batch.terminated.all() and (not data.spaces.action_low or batch.action.abs().max() <= 1)


def clocks(episodes=3, **changes):
    """Of 4 steps each. An observation is [step, episode, start]."""
    env = gym.make("probes:Clock-v0", actions="continuous", max_episode_steps=4)
    *whole, last = played(env, episodes)
    changed = last | {name: change(last[name].copy()) for name, change in changes.items()}
    return write("test/data-v0", [*whole, changed], env, names_env=False)


def put(index, value):
    return lambda x: (x.__setitem__(index, value), x)[1]


def test_episodes_keep_their_last_observations_and_a_log_that_stops_is_cut_off():
    data = loaded(clocks(truncations=put(-1, False)))
    for batch in (*data.batches(), data.sample(200)):
        assert torch.equal(batch.next_obs, batch.obs + torch.tensor([1, 0, 0])) and not batch.terminated.any()
        assert torch.equal(batch.truncated, batch.obs[:, 0] == 3)
    assert (len(data), data.returns.tolist(), data.lengths.tolist()) == (12, [40] * 3, [4] * 3)


def test_held_out_data_is_whole_episodes():
    rest, held = loaded(clocks(10)).split(0.2, seed=1)
    numbers = [set(part.sample(500).obs[:, 1].tolist()) for part in (rest, held)]
    assert (len(rest), len(held)) == (32, 8) and sorted([*numbers[0], *numbers[1]]) == list(range(10))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"observations": put((4, 1), np.nan)},
            "Episode 2 of the dataset test/data-v0 has nan in the observation of step 4",
        ),
        ({"rewards": put(1, np.inf)}, "inf in the reward of step 1"),
        ({"rewards": put(1, 1e300)}, "1e+300 in the reward"),
        ({"actions": put(2, np.nan)}, "nan in the action of step 2"),
        ({"observations": lambda x: x[:-1]}, "one more observation than actions"),
        ({"observations": lambda x: x[:, :2]}, "observations of shape (2,)"),
        ({"terminations": put(1, True)}, "ends at step 1, but has more steps"),
        ({"truncations": lambda x: x[:2]}, "one reward, termination and truncation for each step"),
    ],
)
def test_flaw_is_named(changes, message):
    assert message in refusal(clocks(**changes))


def test_actions_beyond_their_bounds_are_clipped_aloud(capsys):
    (batch,) = loaded(clocks(actions=put(3, 7))).batches()
    assert batch.action[-1] == 1 and "1 of the dataset's actions" in capsys.readouterr().err


def test_choice_outside_its_space_is_named():
    (episode,) = played(env := gym.make("CartPole-v1"), 1)
    episode["actions"][3] = 2
    assert "has 2 in the action of step 3" in refusal(write("test/data-v0", [episode], env))


def test_what_is_no_dataset_is_named(monkeypatch):
    assert "--dataset" in refusal("") and "There is no folder logs/today" in refusal("logs/today")
    Path("log.csv").touch()
    assert "is not a Minari dataset" in refusal("log.csv")
    assert "is empty" in refusal(write("test/empty-v0", [], gym.make("CartPole-v1")))
    file = folder_of(name := clocks()) / "data/main_data.hdf5"
    file.write_bytes(file.read_bytes()[:3000])
    assert "damaged or cut short" in refusal(name)
    file.with_name("metadata.json").write_text("{")
    assert "damaged or cut short" in refusal(name)
    monkeypatch.setattr(minari, "download_dataset", lambda name: 1 / 0)
    assert "could not download it: division by zero" in refusal("public/none-v0")


def test_id_that_is_not_on_disk_is_downloaded_and_a_folder_is_read_where_it_is(monkeypatch):
    shutil.move(folder_of(clocks()), "elsewhere")
    monkeypatch.setattr(minari, "download_dataset", lambda name: shutil.copytree("elsewhere", folder_of(name)))
    assert [len(loaded(name)) for name in ("elsewhere", "elsewhere/data", "public/clocks-v0")] == [12] * 3


def test_spaces_must_be_the_environments():
    name = record("probes:Cue-v0", actions="lopsided", names_env=False)
    assert "does not match" in refusal(name, env_id="Pendulum-v1")
    assert "does not match" in refusal(name, env_id="probes:Cue-v0", env_kwargs={"actions": "square"})
    with pytest.raises(solorl.UserError, match=r"cannot learn\. Use bc\.py or iql\.py"):
        td3_bc.train(td3_bc.Args(dataset=record("CartPole-v1", name="test/other-v0")))


def edit_metadata(name, **changes):
    metadata = json.loads((path := folder_of(name) / "data/metadata.json").read_bytes())
    spec = json.loads(metadata["env_spec"]) | changes.pop("spec", {})
    metadata = {key: value for key, value in (metadata | changes).items() if value is not None}
    path.write_text(json.dumps(metadata | {"env_spec": json.dumps(spec)}))
    return name


@pytest.mark.parametrize(
    "changes",
    [
        {"spec": {"entry_point": "trap:Env"}},
        {"spec": {"id": "trap:Env-v0"}},
        {"spec": {"id": "trap"}},
        {"spec": {"additional_wrappers": [{"name": "Env", "entry_point": "trap:Env", "kwargs": {}}]}},
        {"spec": {"entry_point": "trap:Env"}, "action_space": None},
    ],
)
def test_dataset_cannot_choose_code_to_run(changes):
    Path("trap.py").write_text("open('sprung', 'w').close()")
    message = refusal(edit_metadata(record("CartPole-v1"), **changes))
    assert ("only if you name it" in message or "lacks its spaces" in message) and not Path("sprung").exists()


def test_datasets_environment_comes_with_its_settings_and_reference_returns():
    options = {"ref_min_score": -7, "ref_max_score": 3}
    name = record("CartPole-v1", options=options, max_episode_steps=5, sutton_barto_reward=True)
    result = cloned(name)
    assert (result.evaluation.returns, result.evaluation.lengths) == ([0], [5])
    assert json.loads((result.run_dir / "eval.json").read_bytes())["normalized_score"] == pytest.approx(70)
    assert evals.evaluate(result.run_dir, eval_episodes=1) == result.evaluation
    assert evals.evaluate(result.run_dir, max_episode_steps=6).normalized_score is None
    other = cloned(name, env_kwargs={"sutton_barto_reward": False}).evaluation
    assert other.returns == [5] and other.normalized_score is None


def test_without_an_environment_it_trains_and_says_what_evaluation_needs():
    name = record("CartPole-v1", names_env=False)
    assert "--eval-interval needs an environment" in refusal(name, eval_interval=2)
    result = cloned(name)
    with pytest.raises(solorl.UserError, match="Name one with --env-id"):
        evals.evaluate(result.run_dir)
    assert result.evaluation is None and evals.evaluate(result.run_dir, env_id="CartPole-v1").mean > 0
    assert cloned(name, env=lambda: gym.make("CartPole-v1")).evaluation.mean > 0


def test_resume_refuses_data_that_has_changed():
    run_dir = cloned(name := clocks()).run_dir
    minari.delete_dataset(name)
    clocks(rewards=put(0, 3))
    with pytest.raises(solorl.UserError, match="has changed since this run began"):
        bc.train(bc.Args(resume=str(run_dir), total_updates=8))


def save(run_dir, name="mine/played-v0", *more):
    return evals_command("--model-path", run_dir, "--eval-episodes", 3, "--save-dataset", name, *more)


def test_recording_is_the_evaluation_and_replays_in_minari(capsys):
    run_dir = train(sac, max_episode_steps=7, env_kwargs={"g": 3.0}).run_dir
    recorded = evals.evaluate(run_dir, eval_episodes=3, save_dataset="mine/played-v0")
    assert list(minari.list_local_datasets()) == ["mine/played-v0"]
    env = (dataset := minari.load_dataset("mine/played-v0")).recover_environment()
    assert [sum(e.rewards) for e in dataset] == pytest.approx(recorded.returns)
    for episode, about in zip(dataset, dataset.storage.get_episode_metadata(range(3)), strict=True):
        seen = [env.reset(seed=about["seed"])[0], *(env.step(action)[0] for action in episode.actions)]
        assert np.array_equal(seen, episode.observations) and episode.truncations.tolist() == [False] * 6 + [True]
    assert save(run_dir) == save(run_dir, "../up-v0") == 2 and "already a dataset" in capsys.readouterr().err
    assert cloned("mine/played-v0").evaluation.lengths == [7]


class Static(gym.Env):
    """Noise, which JPEG would spoil, in one array that each step overwrites."""

    observation_space = gym.spaces.Dict(
        [("view", gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)), ("dial", gym.spaces.Discrete(3))]
    )
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time, self.view = -1, np.empty((32, 32, 3), np.uint8)
        return self.step(0)[0], {}

    def step(self, action):
        self.time += 1
        self.view[:] = np.random.default_rng(self.time).integers(256, size=self.view.shape)
        return {"view": self.view, "dial": self.time}, 1.0, self.time == 2, False, {}


def test_images_are_recorded_and_read_without_loss():
    evals.evaluate(train(ppo, env=Static, env_id=None).run_dir, env=Static, eval_episodes=1, save_dataset="static-v0")
    (batch,) = loaded("static-v0").batches()
    assert np.array_equal(batch.next_obs["view"][1], np.random.default_rng(2).integers(256, size=(32, 32, 3)))
    assert batch.obs["view"].dtype == torch.uint8 and batch.next_obs["vector"].tolist() == [[0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize("env_id", ["own_probes:Cockpit-v0", "own_probes:Drive-v0"])
def test_text_nested_actions_and_masks_go_from_a_model_to_its_clone(env_id):
    assert save(train(ppo, env_id=env_id, max_episode_steps=None).run_dir, "mine/played-v0", "--env-id", env_id) == 0
    (batch,) = loaded("mine/played-v0", env_id=env_id).batches()
    assert (batch.mask is not None) == ("Drive" in env_id) and len(by_path(vars(batch))) == 8
    assert cloned("mine/played-v0", env_id=env_id).evaluation.lengths == [1]


def test_failed_recording_leaves_nothing(tripwire):
    run_dir = train(ppo, **on_probe(ppo, "Tripwire"), eval_episodes=0).run_dir
    tripwire(1, "raise")
    with pytest.raises(ZeroDivisionError):
        evals.evaluate(run_dir, save_dataset="mine/played-v0")
    assert not list(folder_of("").iterdir())


@pytest.mark.parametrize("script", [sac, td3, dqn, flash_sac], ids=name_of)
def test_replay_starts_with_the_data_once(script, monkeypatch):
    """15 steps are dealt to 4 environments, so stretches end within episodes, and one step comes twice."""
    settings, replays = on_probe(script, "Clock", length=5), []
    name = record("probes:Clock-v0", 3, **settings["env_kwargs"])
    unfinished = solorl.Run.unfinished
    monkeypatch.setattr(solorl.Run, "unfinished", lambda run: replays.append(run._kept["replay"]) or unfinished(run))
    run_dir = train(script, **settings, dataset=name, total_timesteps=80).run_dir
    script.train(script.Args(resume=str(run_dir), total_timesteps=120))
    replay = replays[-1]
    assert len(replay) == 16 + 120
    now, then = (solorl.map_fields(lambda x, t=t: x[t], replay.windows_at(torch.arange(16), 2)) for t in range(2))
    assert sorted(now.obs[:, :2].tolist()) == sorted([[0, 0], *([t, e] for t in range(5) for e in range(3))])
    goes_on = ~(now.terminated | now.truncated)
    assert goes_on.sum() == 9 and torch.equal(now.next_obs[goes_on], then.obs[goes_on])
    assert torch.equal(now.terminated, now.obs[:, 0] == 4)


def test_replay_refuses_data_that_it_cannot_hold_or_that_lacks_masks(capsys):
    assert script_command(dqn, *flags(dqn, dataset=record("CartPole-v1", 9), buffer_size=40)) == 2
    assert "Raise --buffer-size" in capsys.readouterr().err
    env = gym.make("Taxi-v4")
    episodes = [episode | {"infos": {}} for episode in played(env, 1)]
    with pytest.raises(solorl.UserError, match="has none"):
        train(dqn, env_id="Taxi-v4", dataset=write("test/taxi-v0", episodes, env))
    assert load(train(dqn, env_id="Taxi-v4", dataset=record("Taxi-v4", 1, name="masked-v0")).run_dir / "model.pt")[
        "step"
    ]


@pytest.mark.parametrize("kwargs", [{}, {"sutton_barto_reward": True}])
def test_data_from_another_task_goes_into_replay_with_a_warning(kwargs, capsys):
    train(dqn, dataset=record("CartPole-v1", **kwargs), total_timesteps=8)
    assert ("not this run's environment" in capsys.readouterr().err) == bool(kwargs)


def test_other_wrappers_give_no_normalised_score(capsys):
    name = record("CartPole-v1", options={"ref_min_score": 0, "ref_max_score": 9})
    result = cloned(name, env_wrapper=('gymnasium.wrappers:ClipReward{"max_reward": 0.5}',))
    assert result.evaluation.normalized_score is None and "other wrappers" in capsys.readouterr().err


@pytest.mark.parametrize("script", [dqn_atari, rainbow_atari], ids=name_of)
@pytest.mark.parametrize("is_stacked", [False, True])
def test_replay_of_frames_starts_with_images_or_their_stacks(script, is_stacked, monkeypatch):
    """The data is dealt to 4 environments, so stretches begin within episodes."""
    env_id, replays, new_replay = standard_env(script), [], solorl.Replay
    if is_stacked:
        evals.evaluate(
            train(script, total_timesteps=4).run_dir, save_dataset=(name := "test/stacks-v0"), eval_episodes=3
        )
    else:
        env = gym.make(env_id, max_episode_steps=11)
        name = write("test/images-v0", played(env, 3), env, names_env=False)
    monkeypatch.setattr(solorl, "Replay", lambda *a, **k: replays.append(new_replay(*a, **k)) or replays[-1])
    run_dir = train(script, dataset=name, total_timesteps=72).run_dir
    script.train(script.Args(resume=str(run_dir), total_timesteps=80))

    expected = []
    for episode in minari.load_dataset(name):
        stacks = episode.observations
        if not is_stacked:
            frames = torch.from_numpy(stacks).reshape(*stacks.shape[:3], -1).permute(0, 3, 1, 2)
            frames = torch.nn.functional.interpolate(frames, 36, mode="bilinear", antialias=True).numpy()
            stacks = [np.concatenate([frames[max(0, t - age)] for age in (3, 2, 1, 0)]) for t in range(len(frames))]
        expected += pairwise(stacks)
    stretch = -(-len(expected) // 4)
    places = torch.arange(4 * stretch).view(stretch, 4).T.flatten()[: len(expected)]
    for replay in replays:
        held = replay.at(places)
        np.testing.assert_array_equal(torch.stack([held.obs, held.next_obs], 1), expected)


def test_grey_images_need_no_last_axis_and_stacks_must_start_as_ours_do():
    grey = gym.wrappers.ReshapeObservation(gym.make(standard_env(dqn_atari), max_episode_steps=5), (36, 36))
    assert train(dqn_atari, dataset=write("test/grey-v0", played(grey, 1), grey, names_env=False)).evaluation
    padded = gym.wrappers.FrameStackObservation(grey, 4, padding_type="zero")
    name = write("test/padded-v0", played(padded, 1), padded, names_env=False)
    with pytest.raises(solorl.UserError, match=r"Episode 0 .* first frame repeated"):
        train(dqn_atari, dataset=name)
    with pytest.raises(solorl.UserError, match="--frame-stack"):
        train(dqn_atari, dataset=name, frame_stack=3)


def test_recorded_rewards_are_clipped_as_the_environments_are():
    env = gym.make(standard_env(dqn_atari), max_episode_steps=5)
    episodes = [episode | {"rewards": 7 * episode["rewards"]} for episode in played(env, 1)]
    name = write("test/loud-v0", episodes, env, names_env=False)
    for norm_reward, expected in ((True, 7), (False, 1)):
        run_dir = train(dqn_atari, dataset=name, norm_reward=norm_reward, num_envs=1, total_timesteps=4).run_dir
        assert (
            load(run_dir / "checkpoint.pt")["parts"]["replay"]["fields"]["reward"][0][:5].tolist() == [[expected]] * 5
        )


@scripts_where(lambda script: has_flag(script, "learning_starts") and sees_rows(script))
def test_every_replay_starts_with_the_dataset(script):
    name = record(standard_env(script), 2, max_episode_steps=20)
    recorded = minari.load_dataset(name)
    fields = load(train(script, dataset=name, num_envs=1, total_timesteps=80).run_dir / "checkpoint.pt")["parts"][
        "replay"
    ]
    stored = torch.cat(fields["fields"]["obs"])[: recorded.total_steps, 0]
    np.testing.assert_array_equal(stored, np.concatenate([episode.observations[:-1] for episode in recorded]))
