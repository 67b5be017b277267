"""Named fields go from an environment through backends, replay, the model file and export, with their own types."""

from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector import AutoresetMode
from support import load
from torch import nn
from vector_probes import vector_of

import evals
import solorl
from evals import onnx_files
from solorl.records import by_path, nested

SCRIPT = solorl.Script(globals(), family="dqn", actions=["discrete"], fields=True)
FORMS = {"camera": ((6, 5, 3), torch.uint8), "dials/0": ((1,), torch.float32), "dials/1": ((3,), torch.float32)}


class Dashboard(gym.Env):
    """Every field shows the step within an episode of two, and the camera overwrites one array."""

    observation_space = Dict(camera=Box(0, 255, (6, 5, 3), np.uint8), dials=Tuple([Box(0, 2, ()), Discrete(3)]))
    action_space = Discrete(2)

    def show(self):
        self.image[:] = 100 * self.time
        return {"dials": (np.float32(self.time), self.time), "camera": self.image}

    def reset(self, *, seed=None, options=None):
        self.time, self.image = 0, np.zeros((6, 5, 3), np.uint8)
        return self.show(), {}

    def step(self, action):
        self.time += 1
        return self.show(), float(action), self.time == 2, False, {}


for mode in AutoresetMode:
    gym.register(f"Dashboard{mode.value}-v0", Dashboard, vector_entry_point=partial(vector_of, Dashboard, mode))


@dataclass(kw_only=True)
class Args(solorl.Args):
    env_id: str = "test_fields:DashboardSameStep-v0"
    num_envs: int = 2
    total_timesteps: int = 12


class Policy(nn.Module):
    def __init__(self, spaces, args):
        super().__init__()
        self.layer = nn.Linear(sum(int(np.prod(field.shape)) for field in spaces.obs.values()), 2)

    def forward(self, obs):
        return self.layer(torch.cat([obs["camera"].flatten(1) / 255, obs["dials/0"], obs["dials/1"]], 1))

    def act(self, obs, state=None, mask=None, stochastic=False):
        return self(obs).argmax(-1, keepdim=True), state


def play(args):
    with solorl.Run(args, script=SCRIPT) as run:
        policy, replay = Policy(run.envs.spaces, args), solorl.Replay(run.envs, 100, args.total_timesteps)
        with torch.no_grad():  # action 1 at the first step of an episode, and 0 at the second
            policy.layer.weight.zero_()[0, :90] = 1
            policy.layer.bias.copy_(torch.tensor([0.0, 1.0]))
        run.keep(policy, replay=replay)
        obs = run.envs.reset()
        while run.unfinished():
            step = run.envs.step(action := policy.act(obs)[0])
            replay.add(step.transition(obs, action))
            obs = step.obs
    return run.result, replay


def time_shown(obs):
    assert {name: (field.shape[1:], field.dtype) for name, field in obs.items()} == FORMS
    time = obs["dials/0"][:, 0].long()
    assert (obs["camera"].flatten(1) == 100 * time[:, None]).all() and torch.equal(obs["dials/1"], torch.eye(3)[time])
    return time


@pytest.mark.parametrize(
    ("backend", "mode"),
    [
        ("sync", "SameStep"),
        pytest.param("async", "SameStep", marks=pytest.mark.thorough),
        *(("native", m.value) for m in AutoresetMode),
    ],
)
def test_fields_stay_together_through_a_backend_replay_and_a_resume(backend, mode):
    play(Args(env_id=f"test_fields:Dashboard{mode}-v0", env_backend=backend, env_workers=1, run_dir="run"))
    _, replay = play(Args(resume="run", total_timesteps=20, env_backend="sync"))
    batch = replay.at(torch.arange(20))
    assert torch.equal(time_shown(batch.obs), torch.arange(20) // 2 % 2)
    assert torch.equal(time_shown(batch.next_obs), time_shown(batch.obs) + 1)
    assert torch.equal(batch.terminated, time_shown(batch.next_obs) == 2)
    assert load("run/checkpoint.pt")["parts"]["replay"]["fields"]["obs.camera"][0].dtype == torch.uint8


@pytest.mark.thorough
def test_model_with_fields_reloads_and_exports():
    result, replay = play(Args())
    assert evals.evaluate(result.run_dir, script=__file__) == result.evaluation
    onnx_files.export(result.run_dir, "policy.onnx", script=__file__)
    obs = replay.at(torch.arange(7)).obs
    feed = {name: field.numpy() for name, field in by_path({"obs": obs}).items()}
    (action,) = onnxruntime.InferenceSession("policy.onnx").run(None, feed)
    assert action.tolist() == result.policy.act(obs)[0].flatten().tolist() == [1, 1, 0, 0, 1, 1, 0]


def test_image_that_is_not_bytes_is_refused(monkeypatch):
    monkeypatch.setattr(
        gym.spec("DashboardSameStep-v0").entry_point,
        "show",
        lambda env: {"dials": (0, 0), "camera": np.full((6, 5, 3), 0.5)},
    )
    with pytest.raises(solorl.UserError, match="Correct its observation_space"):
        play(Args())


def test_records_keep_named_and_added_fields_through_stacking_and_minibatches():
    def record(t):
        number = 2 * t + torch.arange(2)
        transition = solorl.Transition({"a": number, "b": -number}, *[number] * 5)
        transition.bonus = 10 * number
        return transition

    parts = list(solorl.minibatches(solorl.stack([record(t) for t in range(3)]), 2))
    assert sorted(torch.cat([part.action for part in parts]).tolist()) == list(range(6))
    assert all(torch.equal(part.bonus, -10 * part.obs["b"]) and part.mask is None for part in parts)


def test_paths_and_nesting_undo_each_other():
    fields = {"obs": {"a.b": 1, "c": 2}, "reward": 3}
    assert nested(by_path(fields)) == fields
