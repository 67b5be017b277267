"""Sequence and Graph observations, and a Box's rows as a set."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence, Tuple
from support import ASYNC, action_kind, by_path, sampled, sees_rows, takes_pettingzoo, train

import evals
import solorl
from algos import ars, dqn, ppo, ppo_transformer
from evals import onnx_files
from solorl.records import map_fields
from solorl.schema import Schema

POINT, ORDER = Box(-1, 1, (2,)), Dict(kind=Discrete(3), place=Box(0, 1, (2,), np.float64))
SPACES = {
    "sequence": (Sequence(POINT), ()),
    "stacked": (Sequence(ORDER, stack=True), ()),
    "tuples": (Tuple([Sequence(Tuple([Discrete(2), POINT])), POINT]), ()),
    "graph": (Graph(POINT, Discrete(2)), ()),
    "bare_edges": (Graph(Discrete(3), None), ()),
    "rows": (Box(-1, 1, (4, 2)), ("set",)),
    "all": (
        Dict(dial=POINT, orders=Sequence(ORDER), roads=Graph(Discrete(2), POINT), see=Box(0, 255, (8, 8), np.uint8)),
        (),
    ),
}


class Shows(gym.Env):
    def __init__(self, name="all", actions="discrete"):
        self.observation_space = deepcopy(SPACES[name][0])
        self.action_space = Discrete(2) if actions == "discrete" else Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(np.sum(action)), False, False, {}


class Queue(gym.Env):
    """It gains an element in each step."""

    observation_space, action_space = Dict(jobs=Sequence(POINT)), Discrete(2)

    def __init__(self, start=0):
        self.start = start

    def reset(self, *, seed=None, options=None):
        self.count = self.start - 1
        return self.step(0)[0], {}

    def step(self, action):
        self.count += 1
        return {"jobs": (np.float32([0, 1]),) * self.count}, 0.0, False, False, {}


class Rebuilds(Shows):
    """Like highway-env's tasks, it builds a new space at each reset."""

    def reset(self, *, seed=None, options=None):
        self.observation_space = deepcopy(self.observation_space)
        return super().reset()


gym.register("Rebuilds-v0", f"{__name__}:Rebuilds")
gym.register("Shows-v0", f"{__name__}:Shows")
gym.register("Queue-v0", f"{__name__}:Queue")
ROOMY = ("orders=set:64", "roads=graph:16:128")


def settings_for(name, actions="discrete"):
    read_as = ROOMY if name == "all" else SPACES[name][1]
    return {"env_id": f"{__name__}:Shows-v0", "env_kwargs": {"name": name, "actions": actions}, "read_as": read_as}


def features_of(space, values, *read_as):
    """All from the same weights and the same statistics."""
    torch.manual_seed(0)
    schema = Schema(space, Discrete(2), "images", read_as)
    normalizer, encoder = solorl.ObsNormalizer(schema.spaces), solorl.Encoder(schema.spaces)
    batch = map_fields(lambda *rows: torch.from_numpy(np.array(rows)), *map(schema.encode, values))
    normalizer.update(batch)
    alone = [encoder(normalizer(map_fields(lambda field, i=i: field[i], batch))) for i in range(len(values))]
    torch.testing.assert_close(together := encoder(normalizer(batch)), torch.stack(alone))
    return together


def test_set_does_not_depend_on_order_or_room_and_may_be_empty():
    a, b, c = np.float32([[0.1, 0.5], [-0.3, 0.2], [0, 0]])
    values = [(a, b, c), (c, a, b), (a, b), (a, a, b), ()]
    features = features_of(Sequence(POINT), values, "set:3")
    torch.testing.assert_close(features, features_of(Sequence(POINT), values, "set:50"))
    torch.testing.assert_close(features[0], features[1])
    assert torch.pdist(features[1:]).min() > 1e-2 and not features[-1].any()


def test_rows_of_a_box_do_not_depend_on_order_or_rows_of_zeros():
    rows = np.float32([[0.1, 0.5], [-0.3, 0.2], [0, 0]])
    features = features_of(Box(-1, 1, (3, 2)), [rows, rows[::-1]], "set")
    torch.testing.assert_close(features, features_of(Sequence(POINT), [rows[:2]] * 2))


def test_graph_depends_on_its_edges_and_not_on_their_numbering():
    nodes, edges, links = np.float32([[0, 1], [1, 0], [-1, 0]]), np.array([0, 1]), np.array([[0, 1], [1, 2]])
    graphs = [
        (nodes, edges, links),
        (nodes[[2, 0, 1]], edges[::-1], (links[::-1] + 1) % 3),
        (nodes, edges, links[:, ::-1]),
        (nodes, edges[::-1], links),
        (nodes, None, None),
        (nodes[:0], edges[:0], links[:0]),
    ]
    features, roomy = (
        features_of(Graph(POINT, Discrete(2)), [GraphInstance(*own) for own in graphs], word)
        for word in ("graph:3:2", "graph:9:40")
    )
    torch.testing.assert_close((features[0], features), (features[1], roomy))
    assert torch.pdist(features[1:]).min() > 1e-2


def test_statistics_are_those_of_the_elements_alone():
    schema = Schema(Sequence(POINT), Discrete(2), "images")
    normalizer, points = (
        solorl.ObsNormalizer(schema.spaces),
        np.random.default_rng(0).normal(1e3, 2, (9, 2)).astype("f"),
    )
    for part in (points[:0], points[:2], points[:0], points[2:]):
        normalizer.update(torch.from_numpy(schema.encode(part)))
    found = normalizer(torch.from_numpy(schema.encode(points)))[:, 1:]
    np.testing.assert_allclose(found, (points - points.mean(0)) / points.std(0), atol=1e-3)


@pytest.mark.parametrize(
    ("space", "value", "read_as", "message"),
    [
        (Box(-1, 1, (3, 2)), np.zeros((3, 2)), "set:2", "has 3 rows, so give"),
        (Sequence(POINT), np.zeros((3, 2)), "set:2", "3 elements.*--read-as set:6"),
        (Sequence(POINT), np.zeros((2, 3)), "set", "Correct its observation_space"),
        (Sequence(Discrete(2)), (0, 2), "set", "whole numbers from 0 to 1"),
        (Graph(Discrete(2), None), ([0, 1], None, [[0, 1]] * 3), "graph:4:2", "--read-as graph:4:6"),
        (Graph(Discrete(2), None), ([0, 1], None, [[0, 2]]), "graph", "pairs of their numbers"),
        (Graph(Discrete(2), POINT), ([0, 1], None, [[0, 1]]), "graph", "Correct its observation_space"),
        (Sequence(Sequence(POINT)), (), "set", "need a fixed size"),
        (POINT, (), "set", "needs a Sequence"),
        (Sequence(POINT), (), "set:0", "--read-as takes"),
    ],
)
def test_what_does_not_fit_is_an_error(space, value, read_as, message):
    with pytest.raises(solorl.UserError, match=message):
        Schema(space, Discrete(2), "images", [read_as]).encode(value)


def test_run_that_outgrows_its_room_stops_and_can_go_on_with_more():
    queue = {"env_id": f"{__name__}:Queue-v0", "max_episode_steps": 40}
    with pytest.raises(solorl.UserError, match=r"jobs has 33 elements.*--read-as jobs=set:66"):
        train(ppo, **queue, run_dir="run")
    assert train(ppo, **queue, read_as="jobs=set:66", init_from="run").evaluation.lengths == [40, 40]
    assert train(ppo, **queue | {"env_kwargs": {"start": 50}}).evaluation.lengths == [40, 40]


@pytest.mark.parametrize("name", ["rows", "all"])
def test_space_that_is_rebuilt_at_each_reset_is_read_the_same(name):
    ids = (f"{__name__}:{own}-v0" for own in ("Shows", "Rebuilds"))
    usual, rebuilt = (train(dqn, **settings_for(name) | {"env_id": own}, max_episode_steps=4) for own in ids)
    torch.testing.assert_close(usual.policy.state_dict(), rebuilt.policy.state_dict())
    assert evals.evaluate(rebuilt.run_dir, eval_episodes=2) == rebuilt.evaluation


def test_script_with_no_encoder_refuses():
    with pytest.raises(solorl.UserError, match=r"cannot read jobs.*--read-as jobs=skip"):
        train(ars, env_id=f"{__name__}:Queue-v0")


@sampled(lambda script: script.SCRIPT.images and sees_rows(script) and not takes_pettingzoo(script))
def test_trains_resumes_and_reloads(script):
    settings = settings_for("all", action_kind(script)) | {"run_dir": "run", "max_episode_steps": 4}
    before = deepcopy(train(script, **settings, total_timesteps=80, batch_size=8).policy)
    result = script.train(script.Args(resume="run", total_timesteps=160))
    assert evals.evaluate("run", eval_episodes=2) == result.evaluation
    for old, new in zip(before.encoder.sets, result.policy.encoder.sets, strict=True):
        assert not torch.equal(old.embed[0].weight, new.embed[0].weight)


@pytest.mark.parametrize("name", SPACES)
def test_predict_gives_the_players_actions_for_one_and_for_a_batch(name):
    result, env = train(ppo, **settings_for(name, "continuous"), total_timesteps=64), Shows(name, "continuous")
    (space := gym.vector.utils.batch_space(env.observation_space, 3)).seed(0)
    each = list(gym.vector.utils.iterate(space, batch := space.sample()))
    model, expected = evals.load(result.run_dir), [solorl.Player(result.policy, env)(obs, {}) for obs in each]
    np.testing.assert_allclose([model.predict(obs)[0] for obs in each], expected, atol=1e-6)
    np.testing.assert_allclose(model.predict(batch)[0], expected, atol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize(("script", "name"), [(ppo, "all"), (ppo, "sequence"), (ppo_transformer, "bare_edges")])
def test_export_takes_the_padded_tables(script, name):
    policy = train(script, **(settings := settings_for(name, "continuous")), run_dir="run").policy
    onnx_files.export("run", "policy.onnx")
    schema = Schema(space := deepcopy(SPACES[name][0]), POINT, "images", settings["read_as"])
    space.seed(0)
    obs = map_fields(lambda *rows: np.array(rows), *(schema.encode(space.sample()) for _ in range(5)))
    state = {"state": np.zeros((5, policy.state_size), "f")} if script.SCRIPT.memory else {}
    found = onnxruntime.InferenceSession("policy.onnx").run(None, by_path({"obs": obs}) | state)[0]
    np.testing.assert_allclose(found, policy.act(map_fields(torch.from_numpy, obs))[0].detach(), atol=1e-5)


@pytest.mark.parametrize("backend", [ASYNC])
def test_workers_give_the_same_run(backend):
    runs = [train(dqn, **settings_for("graph"), env_backend=own).policy for own in ("sync", backend)]
    torch.testing.assert_close(runs[0].state_dict(), runs[1].state_dict())


@pytest.mark.thorough
def test_check_reads_sets_and_graphs(capsys):
    assert not solorl.check(f"{__name__}:Shows-v0", episodes=2, max_episode_steps=5, read_as=ROOMY).problems
    assert "Start with ppo.py" in capsys.readouterr().out
