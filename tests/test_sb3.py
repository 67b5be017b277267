"""Models and recipes from Stable-Baselines3."""

import inspect
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from support import evals_command, load, script_command, solorl_command, train, words_of

import evals
import solorl
from algos import a2c, c51, dqn, dqn_atari, ppo, ppo_atari, ppo_continuous, sac, td3
from evals import onnx_files
from solorl import zoo
from solorl.cli import parse_args

SPACES = {
    "vector": Box(-3, 9, (5,)),
    "cell": Discrete(4),
    "parts": Dict(b=Box(2, 7, (2,)), a=Discrete(3)),
    "image": Box(0, 255, (40, 48, 3), np.uint8),
    "cameras": Dict(eye=Box(0, 255, (40, 40, 1), np.uint8)),
    "box": Box(np.float32([-2, 1]), np.float32([0.5, 4])),
    "multi": MultiDiscrete([2, 3]),
    "bits": MultiBinary(3),
}


class Noise(gym.Env):
    def __init__(self, sees, does):
        self.observation_space, self.action_space = SPACES[sees], SPACES[does]

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), 1.0, False, self.steps == 10, {}


def saved(algorithm, sees="vector", does="cell", policy="MlpPolicy", normalize=None, settings=None, **policy_kwargs):
    """A model with weights large enough that its actions vary, and the words that import it."""
    env = make_vec_env(lambda: Noise(sees, does), seed=0)
    env = env if normalize is None else VecNormalize(env, **normalize)
    kind = getattr(sb3, algorithm, None) or getattr(sb3_contrib, algorithm)
    small = {"n_steps": 64} if "gae_lambda" in inspect.signature(kind).parameters else {"buffer_size": 100}
    model = kind(policy, env, seed=0, policy_kwargs=policy_kwargs, **small, **settings or {}).learn(64)
    for name, weights in model.policy.named_parameters():
        weights.data += torch.randn_like(weights) * (0.5 / weights[0].numel() ** 0.5 if "weight" in name else 0.05)
    model.save("model.zip")
    words = ["import-sb3", "model.zip", "--out", "out", "--env-id", "test_sb3:Noise"]
    words += ["--env-kwargs", json.dumps({"sees": sees, "does": does})]
    if normalize is not None:
        env.save("stats.pkl")
        words += ["--vecnormalize", "stats.pkl"]
    return model, words


@pytest.mark.parametrize(
    ("script", "source"),
    [
        ("ppo", {"algorithm": "PPO"}),
        ("ppo", {"algorithm": "PPO", "sees": "cell", "does": "bits", "net_arch": {"pi": [8, 24, 16], "vf": [4]}}),
        (
            "ppo",
            {
                "algorithm": "PPO",
                "sees": "parts",
                "does": "multi",
                "policy": "MultiInputPolicy",
                "normalize": {"norm_obs_keys": ["b"]},
            },
        ),
        ("ppo", {"algorithm": "PPO", "sees": "image", "policy": "CnnPolicy"}),
        ("ppo", {"algorithm": "PPO", "sees": "image", "policy": "CnnPolicy", "net_arch": [16]}),
        ("ppo_continuous", {"algorithm": "PPO", "does": "box", "normalize": {}}),
        ("a2c", {"algorithm": "A2C", "does": "box", "activation_fn": torch.nn.ReLU}),
        ("dqn", {"algorithm": "DQN", "normalize": {}}),
        ("dqn", {"algorithm": "DQN", "sees": "image", "policy": "CnnPolicy"}),
        ("sac", {"algorithm": "SAC", "does": "box", "normalize": {"norm_obs": False}}),
        ("sac", {"algorithm": "SAC", "sees": "image", "does": "box", "policy": "CnnPolicy"}),
        ("td3", {"algorithm": "TD3", "does": "box", "normalize": {}}),
        ("ddpg", {"algorithm": "DDPG", "does": "box"}),
    ],
)
def test_imported_model_acts_the_same_and_trains_on(script, source, capsys):
    theirs, words = saved(**source)
    assert solorl_command(*words) == 0 and load("out/model.pt")["algorithm"] == script
    out, err = capsys.readouterr()
    assert "run code" in err
    ours, statistics = evals.load("out"), theirs.get_vec_normalize_env()
    for obs in (SPACES[source.get("sees", "vector")].sample() for _ in range(30)):
        expected, _ = theirs.predict(statistics.normalize_obs(obs) if statistics else obs, deterministic=True)
        np.testing.assert_allclose(ours.predict(obs)[0], expected, atol=1e-4)
    evaluate, further = (words_of(line) for line in out.splitlines() if line.startswith("  python"))
    assert evals_command(*evaluate[3:], "--eval-episodes", 1) == 0
    brief = ["--total-timesteps", 64, "--num-envs", 1, "--eval-episodes", 0]
    brief += ["--num-steps", 64] if hasattr(theirs, "gae_lambda") else ["--learning-starts", 62, "--batch-size", 4]
    assert script_command(__import__(further[2], fromlist=["train"]), *further[3:], *brief) == 0


def test_imported_model_samples_with_the_same_deviation():
    theirs, words = saved("PPO", does="box", log_std_init=-3)
    theirs.policy.action_net.weight.data.zero_()
    theirs.policy.action_net.bias.data.copy_(torch.tensor([-1, 2]))
    theirs.save("model.zip")
    solorl_command(*words)
    torch.manual_seed(0)
    actions, _ = evals.load("out").predict(np.zeros((4000, 5)), deterministic=False)
    np.testing.assert_allclose(actions.std(0), theirs.policy.log_std.exp().detach(), rtol=0.05)


@pytest.mark.thorough
@pytest.mark.parametrize(("algorithm", "script"), [("A2C", "ppo_atari"), ("DQN", "dqn_atari")])
def test_atari_model_evaluates_and_exports(algorithm, script):
    import ale_py  # noqa: F401

    env = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4"), 4)
    theirs = getattr(sb3, algorithm)("CnnPolicy", env, seed=0, **{"buffer_size": 1} if algorithm == "DQN" else {})
    theirs.save("model.zip")
    assert solorl_command("import-sb3", "model.zip", "--env-id", "BreakoutNoFrameskip-v4", "--out", "out") == 0
    frames = torch.randint(256, (8, 4, 84, 84), dtype=torch.uint8)
    expected = (
        theirs.q_net(frames) if algorithm == "DQN" else theirs.policy.get_distribution(frames).distribution.logits
    )
    torch.testing.assert_close(evals.load_policy("out")(frames), expected)
    assert evals.evaluate("out", eval_episodes=1, max_episode_steps=20).algorithm == script
    assert "Output action" in onnx_files.export("out", "policy.onnx")


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (
            {"algorithm": "PPO", "activation_fn": torch.nn.ELU, "normalize": {"clip_obs": 5}},
            "activation ELU; clip_obs=5",
        ),
        ({"algorithm": "SAC", "does": "box", "settings": {"use_sde": True}}, "use_sde"),
        ({"algorithm": "SAC", "does": "box", "activation_fn": torch.nn.Tanh}, "activation tanh"),
        ({"algorithm": "PPO", "sees": "cameras", "policy": "MultiInputPolicy"}, "CombinedExtractor with images"),
        ({"algorithm": "PPO", "net_arch": []}, "no hidden layer"),
        ({"algorithm": "QRDQN"}, "QRDQNPolicy"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(source, named, capsys):
    assert solorl_command(*saved(**source)[1]) == 2
    assert named in capsys.readouterr().err and not Path("out").exists()


def test_mistakes_in_the_command_are_named(capsys):
    _, words = saved("PPO", normalize={})
    for mistaken, said in {
        tuple(words[:-2]): "trained under VecNormalize",
        (*words[:-1], "model.zip"): "not what VecNormalize.save wrote",
        (*words[:5], "CartPole-v1", *words[-2:]): "needs observations in Box(5)",
        (words[0], "stats.pkl", *words[2:]): "not a model that Stable-Baselines3 saved",
    }.items():
        assert solorl_command(*mistaken) == 2 and said in capsys.readouterr().err
    assert (solorl_command(*words), solorl_command(*words)) == (0, 2)
    assert evals_command("--model-path", "model.zip") == 2 and "solorl import-sb3 model.zip" in capsys.readouterr().err


def test_off_policy_model_is_not_taken_for_one_without_statistics_unseen(capsys):
    _, words = saved("DQN", sees="parts", policy="MultiInputPolicy", normalize={"norm_obs_keys": ["b"]})
    Path("stats.pkl").rename("vec_normalize.pkl")
    assert solorl_command(*words[:-2]) == 2 and "lies beside it" in capsys.readouterr().err
    Path("vec_normalize.pkl").unlink()
    assert solorl_command(*words[:-2]) == 0 and "does not say whether" in capsys.readouterr().err


def recipe(script, text, *words):
    Path("recipes.yml").write_text(text)
    return parse_args(script.Args, ["--config", "recipes.yml", *words])


def has(args, **expected):
    return {name: getattr(args, name) for name in expected} == expected


@pytest.mark.parametrize("algorithm", zoo.DEFAULTS)
def test_defaults_are_the_librarys(algorithm):
    parameters = inspect.signature(getattr(sb3, algorithm)).parameters
    assert {name: parameters[name].default for name in zoo.DEFAULTS[algorithm]} == zoo.DEFAULTS[algorithm]


def test_recipe_of_the_runs_environment_is_taken_and_our_additions_are_off(capsys):
    text = """
CartPole-v1: &shared
  policy: 'MlpPolicy'
  n_timesteps: !!float 5e4
  train_freq: 16
  policy_kwargs: "dict(net_arch=[32, 32, 32])"
Acrobot-v1:
  <<: *shared
  n_envs: 2
  gradient_steps: -1
  learning_rate: lin_2e-3
  normalize: "{'norm_obs': True, 'norm_reward': False}"
"""
    plain = recipe(dqn, text)
    assert has(plain, total_timesteps=50_000, num_envs=1, train_frequency=16, gradient_steps=1, learning_starts=100)
    assert has(plain, double_q=False, n_step=1, max_hold=1, anneal_lr=False, norm_obs=False, norm_reward=False)
    other = recipe(dqn, text, "--env-id", "Acrobot-v1", "--hidden-size", "8")
    assert has(
        other, train_frequency=32, gradient_steps=32, learning_rate=2e-3, anneal_lr=True, hidden_size=8, num_layers=3
    )
    assert has(other, norm_obs=True, norm_reward=False) and not capsys.readouterr().err


def test_recipes_of_other_algorithms():
    text = "default: {policy: MlpPolicy, n_envs: 4, n_steps: 32, batch_size: 16, normalize: true, frame_stack: 2"
    text += ", target_kl: 0.02}"
    args = recipe(ppo_continuous, text)
    assert has(
        args, num_minibatches=8, update_epochs=10, gamma_warmup=0, activation="tanh", init_log_std=0, target_kl=0.03
    )
    assert args.norm_reward and args.env_wrapper[0] == "gymnasium.wrappers:FrameStackObservation"
    assert has(recipe(sac, "default: {policy: MlpPolicy, ent_coef: 0.1}"), autotune=False, alpha=0.1, hidden_size=256)
    assert has(recipe(sac, "default: {policy: MlpPolicy, ent_coef: auto_0.5}"), autotune=True, alpha=0.5)
    assert has(recipe(td3, "default: {policy: MlpPolicy}"), exploration_noise=0, layer_norm=False, tau=0.005)
    assert has(recipe(a2c, "default: {policy: MlpPolicy}"), num_steps=5, gae_lambda=1, norm_adv=False)
    text = (
        "atari: {policy: CnnPolicy, frame_stack: 4, env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]"
    )
    assert has(recipe(dqn_atari, text + "}"), optimizer="adam", hidden_size=512, num_layers=1, env_wrapper=())
    assert has(recipe(ppo_atari, text + ", clip_range: lin_0.1}"), anneal_clip=True, anneal_steps=1, anneal_lr=False)


def test_flags_beside_a_recipe_keep_its_batch_and_its_rate_of_updates(capsys):
    text = "Acrobot-v1:\ndefault: {policy: MlpPolicy, normalize: no, frame_stack: 2"
    text += ", policy_kwargs: 'dict(net_arch=[8]*3)'}"
    assert has(recipe(ppo, text, "--num-steps", "128", "--num-envs=4"), num_minibatches=8, norm_obs=False, num_layers=3)
    assert recipe(dqn, text, "--num-envs", "8", "--env-wrapper", "a:B").train_frequency == 32
    assert "which --env-wrapper replaces" in capsys.readouterr().err


def test_all_that_a_script_cannot_express_is_listed_at_once():
    text = """
Pendulum-v1: {policy: MlpPolicy, use_sde: true, train_freq: [1, episode], noise_type: ornstein-uhlenbeck, gama: 1,
  n_steps: 3, policy_kwargs: "dict(net_arch=[400, 300], activation_fn=nn.ELU, x=open('made', 'w'))"}"""
    with pytest.raises(solorl.UserError) as refusal:
        recipe(td3, text)
    for name in ("use_sde", "episode", "ornstein", "gama", "--n-step 3", "elu", "open(", "2 layers of 400"):
        assert name in str(refusal.value)
    assert not Path("made").exists()


def test_small_differences_are_listed_unless_a_flag_settles_them(capsys):
    text = "CartPole-v1: {policy: MlpPolicy, clip_range: lin_0.2, policy_kwargs: 'dict(ortho_init=False)'}"
    assert recipe(ppo, text).clip_coef == 0.2
    assert "clip_range: lin_0.2" in (said := capsys.readouterr().err) and "ortho_init" in said
    recipe(ppo, text, "--clip-coef", "0.1")
    assert "clip_range" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "text", "words"),
    [
        (c51, "CartPole-v1: {policy: MlpPolicy}", "is an RL Zoo file"),
        (ppo, "Cartpole-v1: {policy: MlpPolicy}", "no section for CartPole-v1. Did you mean Cartpole-v1"),
        (ppo, "CartPole-v1: {policy: MlpPolicy, policy_kwargs: 'dict(('}", "not in the Zoo's form"),
    ],
)
def test_unusable_recipe_is_refused(script, text, words):
    with pytest.raises(solorl.UserError, match=words):
        recipe(script, text)


def test_gradient_steps_multiply_the_updates_and_not_the_targets_moves(monkeypatch):
    calls = []
    for name in ("dqn_loss", "polyak_average"):
        function = getattr(dqn, name)
        monkeypatch.setattr(dqn, name, lambda *args, f=function: calls.append(f.__name__) or f(*args))
    train(dqn, gradient_steps=3)
    assert (calls.count("dqn_loss"), calls.count("polyak_average")) == (3 * (256 - 64) // 8, (256 - 64) // 64)
