"""Images beside vectors, and mixed actions, in the general scripts."""

import numpy as np
import onnxruntime
import own_probes
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from own_probes import Cockpit, Drive, Shown
from recipes import with_recipe
from support import (
    ASYNC,
    action_kind,
    by_path,
    has_flag,
    is_team,
    load,
    make_envs,
    name_of,
    quick_where,
    sampled,
    spaces_of,
    takes_turns,
    train,
)
from test_probes import learn
from vector_probes import vector_of

import evals
import solorl
from algos import ars, ppo, ppo_lstm, sac
from evals import onnx_files
from solorl.schema import Reader, Schema, schema_of

with_images = sampled(lambda script: script.SCRIPT.images)


def cockpit(script, **kwargs):
    env_id = "own_probes:" + (
        "cockpits" if is_team(script) else "lone_cockpit" if takes_turns(script) else "Cockpit-v0"
    )
    return {"env_id": env_id, "env_kwargs": {"actions": action_kind(script), **kwargs}, "max_episode_steps": None}


def read(space, *read_as):
    return Schema(space, Discrete(2), "images", read_as).spaces


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [
        *(((7, 7, 3), np.uint8, "hwc"), ((3, 96, 64), np.uint8, "chw"), ((6, 40, 40), np.uint8, "chw")),
        *(((10, 10, 12), np.float32, "hwc"), ((8, 40, 50), np.float32, "chw"), ((9, 12), np.uint8, "hw")),
        *(((32, 32), np.float32, "hw"), ((4, 20, 20, 3), np.uint8, "thwc"), ((30, 5), np.float32, "")),
        *(((3, 3, 2), np.int8, ""), ((4, 128), np.uint8, ""), ((4, 30, 2), np.float32, "")),
    ],
)
def test_shape_is_read_as(shape, dtype, axes):
    assert read(Box(0, 1, shape, dtype)).obs.axes == axes


def test_ambiguous_shape_asks_and_the_flag_answers():
    space = Dict(cube=Box(0, 1, (8, 8, 8)), map=MultiBinary([6, 6]))
    with pytest.raises(solorl.UserError, match="Add --read-as cube=chw or cube=hwc"):
        read(space)
    assert {name: f.axes for name, f in read(space, "cube=chw").obs.items()} == {"cube": "chw", "map": "hw"}
    assert read(space, "cube=skip", "map=vector").obs.shape == (36,)
    assert read(Dict(inner=space, dial=Discrete(2)), "inner=skip").obs.shape == (2,)
    with pytest.raises(solorl.UserError, match=r"no part of that name\. It has cube, map"):
        train(ppo, env=lambda: Shown(space, space.sample()), env_id=None, read_as=("cube=chw", "mpa=skip"))


@pytest.mark.parametrize("axes", ["hwc", "chw", "thwc", "tchw"])
def test_every_layout_gives_the_same_channels_scaled_by_the_bounds(axes):
    image = torch.arange(2 * 5 * 6).view(2, 5, 6) + 10
    given = {"hwc": image.permute(1, 2, 0), "chw": image, "thwc": image[..., None], "tchw": image[:, None]}[axes]
    normalizer = solorl.ObsNormalizer(read(Box(10, 110, tuple(given.shape), np.uint8), axes), enabled=False)
    torch.testing.assert_close(normalizer(given.byte().expand(3, 1, *given.shape))[2, 0], (image - 10) / 100)


@pytest.mark.parametrize(("shape", "high"), [((6, 40, 40), 255), ((40, 40, 6), 1)])
def test_frames_keep_their_channels_and_are_stretched_to_their_bounds(shape, high):
    settings = {"env": Shown(Box(0, high, shape, np.uint8), np.full(shape, high, np.uint8)), "frame_size": 40}
    with make_envs(solorl.PixelArgs, **settings, frame_stack=1) as envs:
        assert torch.equal(envs.reset(), torch.full((1, 6, 40, 40), 255, dtype=torch.uint8))


@with_images
def test_trains_resumes_and_reloads_and_says_how_it_reads_each_part(script, capsys):
    train(script, **cockpit(script), run_dir="run")
    said = capsys.readouterr().err
    assert (
        "camera: an image (channels 3, height 7, width 9), scaled from 0 to 255" in said
        and "mission: text, left out" in said
    )
    before = load("run/model.pt")["policy"]
    result = script.train(script.Args(resume="run", total_timesteps=320))
    assert evals.evaluate("run", env_id=cockpit(script)["env_id"], eval_episodes=2) == result.evaluation
    convolutions = [name for name, weights in before.items() if weights.ndim == 4]
    assert convolutions and not any(torch.equal(before[n], result.policy.state_dict()[n]) for n in convolutions)
    if has_flag(script, "buffer_size"):
        assert load("run/checkpoint.pt")["parts"]["replay"]["fields"]["obs.camera"][0].dtype == torch.uint8


@pytest.mark.thorough
@quick_where(
    lambda script: name_of(script) in ("ppo_continuous", "dqn", "sac", "flash_sac", "crossq", "ppo_lstm", "mappo"),
    among=lambda script: script.SCRIPT.images,
)
def test_learns_what_needs_both_a_camera_and_a_dial(script):
    settings = {"learning_rate": 1e-3, "total_timesteps": 8000, "eval_episodes": 400}
    assert learn(script, **cockpit(script), **settings).evaluation.mean > 0.7  # either alone gives 0.5


def test_other_script_says_that_it_flattens_an_image(capsys):
    train(ars, **cockpit(ars))
    assert "camera: an image, which this script flattens to 189 numbers" in capsys.readouterr().err


def test_copy_replaces_the_encoder_on_one_line():
    result = train(with_recipe(ppo, "Your own encoder"), **cockpit(ppo))
    assert result.policy.actor[0].in_features == 3
    assert evals.evaluate(result.run_dir, script="mine.py", eval_episodes=2) == result.evaluation


def test_player_reads_a_raw_environment_as_training_did_and_refuses_another_order_of_keys():
    result, env = train(ppo, **cockpit(ppo)), Cockpit()
    for policy in (result.policy, evals.load_policy(result.run_dir)):
        assert env.action_space.contains(solorl.Player(policy, env)(*env.reset(seed=0)))
        other = Cockpit()
        other.observation_space = Dict(list(env.observation_space.items())[::-1])
        with pytest.raises(solorl.UserError, match="order of keys"):
            solorl.Player(policy, other)


@pytest.mark.thorough
@pytest.mark.parametrize(("script", "env_id"), [(sac, "Cockpit"), (ppo_lstm, "Cockpit"), (ppo, "Drive")])
def test_export_takes_fields_and_gives_each_part_of_an_action(script, env_id):
    settings = cockpit(script) if env_id == "Cockpit" else {"env_id": "own_probes:Drive-v0"}
    result = train(script, **settings, learning_rate=0.01)
    onnx_files.export(result.run_dir, "policy.onnx")
    session, env = onnxruntime.InferenceSession("policy.onnx"), evals.make_env(result.run_dir)
    for seed in range(6):
        seen = env.reset(seed=seed)
        feed = {name: row[None] for name, row in by_path(Reader(schema_of(env), env=env)(*seen)).items()}
        feed |= {"state": np.zeros((1, 32), np.float32)} if script is ppo_lstm else {}
        found = dict(zip((entry.name for entry in session.get_outputs()), session.run(None, feed), strict=True))
        action = solorl.Player(result.policy, env)(*seen)
        expected = {"action": action}
        if env_id == "Drive":
            expected = {f"action.{key}": action[key] for key in ("gear", "lamps")} | {
                "action.pedals/0": action["pedals"][0]
            }
        for name, value in expected.items():
            np.testing.assert_allclose(found[name][0], value, atol=1e-4)
            assert found[name].dtype.kind == value.dtype.kind


@pytest.mark.parametrize("backend", ["sync", ASYNC, "native"])
def test_mixed_actions_reach_the_environment_within_their_masks(backend, monkeypatch):
    spec = own_probes.gym.spec("Drive-v0")
    monkeypatch.setattr(spec, "vector_entry_point", lambda **given: vector_of(Drive, "SameStep", **given))
    result = train(ppo, env_id="own_probes:Drive-v0", env_backend=backend, env_workers=2, max_episode_steps=None)
    assert evals.evaluate(result.run_dir, eval_episodes=20, stochastic=True).lengths == [1] * 20


@pytest.mark.thorough
@pytest.mark.parametrize("script", [ppo, ppo_lstm])
def test_learns_mixed_actions(script):
    result = learn(script, env_id="own_probes:Drive-v0", total_timesteps=8000, eval_episodes=12)
    assert min(result.evaluation.returns) > 0.9


def test_mixed_distribution_is_the_product_of_its_parts():
    torch.manual_seed(0)
    ours, outputs = solorl.ActionDistribution(spaces_of(Drive()), -0.5), torch.randn(50, 9)
    action, parts = ours.draw(outputs, stochastic=True), outputs.split([3, 2, 2, 2], 1)
    oracles = [torch.distributions.Categorical(logits=part) for part in parts[:3]]
    gaussian = torch.distributions.Independent(torch.distributions.Normal(parts[3], ours.log_std.exp()), 1)
    log_prob = sum(oracle.log_prob(action[:, i]) for i, oracle in enumerate(oracles)) + gaussian.log_prob(action[:, 3:])
    entropy = sum(oracle.entropy() for oracle in [*oracles, gaussian])
    torch.testing.assert_close(ours.log_prob_and_entropy(outputs, action), (log_prob, entropy))


@pytest.mark.parametrize(
    ("space", "mask", "row"),
    [
        (MultiBinary(2), np.int8([0, 1]), [1, 0, 1, 1]),
        (MultiBinary(2), [0, 1, 1, 0], [0, 1, 1, 0]),
        (Tuple([Box(0, 1), Discrete(2), MultiBinary(1)]), (None, [0, 1], [0]), [0, 1, 1, 0]),
        (Tuple([Box(0, 1), Discrete(2), MultiBinary(1)]), [0, 1, 0], [0, 1, 1, 0]),
        (Dict(a=MultiDiscrete([2, 2]), b=Discrete(2)), {"a": ([0, 1], [1, 0])}, [0, 1, 1, 0, 1, 1]),
    ],
)
def test_forms_of_a_nested_mask(space, mask, row):
    assert Reader(Schema(Discrete(2), space)).masks.read(0, {"action_mask": mask}).tolist() == row


def test_misspelt_part_of_a_mask_is_refused():
    with pytest.raises(solorl.UserError, match="the key 'gaer'"):
        Reader(schema_of(Drive())).masks.read(0, {"action_mask": {"gaer": [1, 1, 0]}})


def test_small_objects_on_a_blank_image_stay_apart():
    image = torch.zeros(4, 32, 32, dtype=torch.uint8)
    image[:, 0, :3] = torch.tensor([1, 2, 3])
    normalizer = solorl.ObsNormalizer(read(Box(0, 255, (32, 32), np.uint8)))
    normalizer.update(image)
    assert normalizer(image)[0, 0, 0, :3].tolist() == pytest.approx([10 / 3, 20 / 3, 10], abs=0.02)


def test_frame_outside_the_bounds_that_it_is_stretched_from_is_an_error():
    env = Shown(Box(0, 1, (40, 40), np.uint8), np.full((40, 40), 63, np.uint8))
    with pytest.raises(solorl.UserError, match="from 0 to 1, but"), make_envs(solorl.PixelArgs, env=env):
        pass


def test_rollout_that_is_encoded_in_parts_gives_the_same_features():
    encoder = solorl.Encoder(read(Box(0, 255, (64, 64, 3), np.uint8)))
    images = torch.rand(30, 4, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    whole = encoder(images)
    with torch.no_grad():
        torch.testing.assert_close(encoder(images), whole, atol=1e-5, rtol=1e-4)
