"""Using a model and a result from Python, and from a notebook."""

import base64
import pickle
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Text, Tuple
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from support import assert_shows_motion, is_team, on_probe, sampled, train

import evals
import solorl
from algos import mappo, ppo, ppo_continuous, ppo_lstm, ppo_selfplay
from solorl.errors import CALLER, in_callers_words


class Anything(gym.Env):
    def __init__(self, sees, does):
        self.observation_space, self.action_space = sees, does

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), 0.0, False, False, {}


def check_predict(run_dir, **given):
    """It must act as the evaluator's player does, alone and in a batch."""
    env, model = evals.make_env(run_dir, **given), evals.load(run_dir)
    (obs, info), player, state, states = env.reset(seed=0), solorl.Player(model.policy, env), None, None
    for _ in range(4):
        mask = info.get("action_mask")
        action, state = model.predict(obs, state, mask=mask)
        expected = player(obs, info)
        assert data_equivalence(action, expected)
        batch = concatenate(env.observation_space, [obs] * 3, create_empty_array(env.observation_space, 3))
        actions, states = model.predict(batch, states, mask=None if mask is None else [mask] * 3)
        *_, last = iterate(gym.vector.utils.batch_space(env.action_space, 3), actions)
        np.testing.assert_allclose(*(gym.spaces.flatten(env.action_space, x) for x in (last, expected)), atol=1e-5)
        obs, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            break
    return state


@sampled(lambda script: not is_team(script) and not issubclass(script.Args, solorl.GameArgs))
def test_predict_acts_as_evaluation_does(script):
    assert (check_predict(train(script, eval_episodes=0).run_dir) is None) != script.SCRIPT.memory


@pytest.mark.parametrize(
    ("sees", "does"),
    [
        (Discrete(5, start=2), Discrete(3, start=-1)),
        (Box(0, 1, (6, 6, 2)), Box(-3, 7, (2, 2))),
        (Box(1e8, 1e8 + 1, (2,), np.float64), Box(0, 9, (2,), np.int64)),
        (MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [0, -2]]), MultiBinary(3)),
        (
            Dict({"b, c": Box(0, 255, (3, 8, 8), np.uint8), "a": Tuple([Discrete(2), MultiBinary(2), Box(0, 1, ())])}),
            Dict(push=Box(-1, 2, (2,)), gear=Tuple([MultiDiscrete([2, 3]), Box(0, 5, (1,))])),
        ),
        (Dict({1: Box(0, 1, (2,)), 2: Text(3)}), Discrete(2)),
    ],
)
def test_predict_takes_any_spaces(sees, does):
    def env():
        return Anything(sees, does)

    assert check_predict(train(ppo_lstm, env=env, eval_episodes=0).run_dir, env=env).ndim == 1


def test_predict_takes_one_of_several_spaces():
    sees = OneOf([Discrete(2), Box(0, 1, (2,))])
    result = train(ppo, env=lambda: Anything(sees, Discrete(2)), eval_episodes=0)
    assert evals.load(result.run_dir).predict((1, np.zeros(2, np.float32)))[0] in (0, 1)


def test_predict_honours_masks_and_will_not_do_without():
    run_dir = train(ppo, env_id="Taxi-v4", eval_episodes=0).run_dir
    check_predict(run_dir)
    model = evals.load(run_dir)
    assert model.predict(np.arange(6), deterministic=False, mask=np.eye(6))[0].tolist() == [0, 1, 2, 3, 4, 5]
    for mask, words in {None: "needs mask=", (0,) * 6: "allows nothing", (1, 1): "needs 6 entries"}.items():
        with pytest.raises(solorl.UserError, match=words):
            model.predict(3, mask=mask)


@pytest.mark.parametrize(
    ("obs", "words"),
    [
        (np.zeros(8), r"shape \(8,\)"),
        (np.zeros((4, 2)), "needs"),
        (np.full(4, np.nan), "NaN"),
        ((np.zeros(4), {}), "pair that reset returns"),
    ],
)
def test_predict_refuses_what_is_no_observation(obs, words):
    with pytest.raises(solorl.UserError, match=words):
        evals.load(train(ppo, eval_episodes=0).run_dir).predict(obs)


def test_memory_starts_afresh_where_an_episode_does():
    model, obs = evals.load(train(ppo_lstm, eval_episodes=0).run_dir), np.ones((2, 4))
    _, first = model.predict(obs)
    _, second = model.predict(obs, first, episode_start=[True, False])
    assert np.allclose(second[0], first[0]) and not np.allclose(second[1], first[1])
    for mistaken, words in [((first[0],), "state takes"), ((True,), "state takes"), ((None, np.zeros(1)), "third")]:
        with pytest.raises(solorl.UserError, match=words):
            model.predict(obs, *mistaken)


def test_predict_plays_a_game_within_the_masks_in_its_observations():
    model = evals.load(train(ppo_selfplay, env_id="tictactoe_v3", eval_episodes=0).run_dir)
    boards = {"observation": np.zeros((9, 3, 3, 2), np.int8), "action_mask": np.eye(9, dtype=np.int8)}
    assert model.predict(boards)[0].tolist() == list(range(9))


def test_load_sends_a_team_elsewhere():
    with pytest.raises(solorl.UserError, match="Player"):
        evals.load(train(mappo, eval_episodes=0).run_dir)


def test_evaluate_takes_a_policy_in_memory():
    result = train(ppo_continuous, seed=5)
    model = evals.load(result.run_dir)
    for policy in (result.policy, model, evals.load_policy(result.run_dir), result):
        assert evals.evaluate(policy, eval_episodes=2) == result.evaluation
    settings = {"env_id": "Pendulum-v1", "max_episode_steps": 20, "eval_episodes": 2, "seed": 5}
    assert evals.evaluate(lambda obs: model.predict(obs)[0], **settings).returns == result.evaluation.returns
    with pytest.raises(solorl.UserError, match="Give env or env_id"):
        evals.evaluate(lambda obs: 0)
    assert evals.evaluate(lambda obs: obs[2] > 0, env_id="CartPole-v1").mean > 20
    with pytest.raises(solorl.UserError, match="not just an action"):
        evals.evaluate(model.predict, **settings)
    with pytest.raises(solorl.UserError, match="not a int"):
        evals.evaluate(3)


def test_only_a_policy_that_this_process_trained_may_name_code():
    result = train(ppo, env_id="probes:Cue", env_kwargs={"actions": "discrete"})
    assert evals.evaluate(result.policy, eval_episodes=2) == result.evaluation
    with pytest.raises(solorl.UserError, match="name it again"):
        evals.evaluate(evals.load(result.run_dir))


def test_result_has_its_history_a_plot_and_a_summary():
    result = train(ppo, **on_probe(ppo, "Clock", length=4))
    steps, returns = result.history["charts/episodic_return"]
    assert steps[-1] == 256 and set(returns) == {result.evaluation.mean}
    (axes,) = result.plot().axes
    assert list(axes.lines[0].get_ydata()) == list(returns)
    assert [axes.get_ylabel() for axes in result.plot("losses/entropy", "charts/SPS").axes] == [
        "losses/entropy",
        "charts/SPS",
    ]
    with pytest.raises(solorl.UserError, match="Did you mean losses/entropy"):
        result.plot("losses/entropi")
    assert str(result.run_dir) in repr(result) and "Linear" not in repr(result) and repr(result).count("\n") < 8
    assert pickle.loads(pickle.dumps(result)).evaluation == result.evaluation


def test_result_films_an_episode_of_its_evaluation():
    result = train(ppo_continuous)
    assert_shows_motion(result.video(1).path, 21)


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("Raise --total-timesteps, or add --no-norm-obs.", "Raise total_timesteps, or add norm_obs=False."),
        ("Use --device cpu or --action-bounds -1 1.", "Use device='cpu' or action_bounds=(-1, 1)."),
        ("Run: python -m evals --model-path a--b", "Run: python -m evals --model-path a--b"),
    ],
)
def test_messages_name_keywords_in_python(flags, keywords, monkeypatch):
    assert in_callers_words(flags) == flags
    monkeypatch.setattr(CALLER, "is_a_command", False)
    assert in_callers_words(flags) == keywords == str(solorl.UserError(flags))


CELLS = [
    """
import gymnasium as gym, solorl, evals
from algos import ppo

class Tilted(gym.Wrapper):
    def __init__(self, render_mode=None):
        super().__init__(gym.make("CartPole-v1", render_mode=render_mode))
""",
    "solorl.check(Tilted(), total_timesteps=2e5)",
    "result = ppo.train(ppo.Args(env=Tilted, total_timesteps=8192, eval_episodes=2))\nresult",
    "result.plot()",
    "result.video()",
    "action, _ = evals.load(result.run_dir).predict([0, 0, 0.1, 0.5])\n"
    "action.item(), evals.evaluate(result.policy, env=Tilted).mean > 50",
    "ppo.Args(num_envs=0)",
]


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform == "win32", reason="the kernel's sockets are files here")
def test_in_a_real_kernel():
    import nbclient
    import nbformat
    from jupyter_client import AsyncKernelManager

    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS)])
    kernel = AsyncKernelManager(transport="ipc", ip="kernel")
    nbclient.NotebookClient(notebook, kernel, allow_errors=True, timeout=600).execute(cleanup_kc=True)
    nbformat.write(notebook, "notebook.ipynb")
    _, checked, trained, plotted, filmed, used, mistaken = (cell.outputs for cell in notebook.cells)
    advice = "".join(output.get("text", "") for output in checked)
    assert "ppo.train(ppo.Args(env=env, num_envs=1, total_timesteps=200000))" in advice and " --" not in advice
    assert trained[-1].data["text/plain"].startswith("The run in runs")
    assert base64.b64decode(plotted[-1].data["image/png"]).startswith(b"\x89PNG")
    assert filmed[-1].data["text/html"].startswith("<video") and list(Path().rglob("episode-0.mp4"))
    assert used[-1].data["text/plain"] == "(1, True)"
    assert mistaken[-1].evalue == "num_envs must be at least 1, not 0."
