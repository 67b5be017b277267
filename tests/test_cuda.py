"""A run on CUDA must learn what it learns on the CPU, and its files must open on either."""

import json
import os
import re
from pathlib import Path

import torch
from support import BRIEF, compiles, every_script, load, needs_cuda, python, sampled, scripts_where, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from algos import dqn_atari
from solorl.device import GPU_WIDTH

pytestmark = needs_cuda


class DrawsOnTheCpu(TorchDispatchMode):
    """The GPU has a generator of its own, which gives other numbers for the same seed."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not re.search("rand|normal|uniform|multinomial|bernoulli|exponential", operation.name()):
            return operation(*args, **kwargs)
        given = [x.device for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        device = kwargs.get("device") or (given[0] if given else "cpu")
        on_cpu = {"device": torch.device("cpu")} if "device" in kwargs else {}
        drawn = operation(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **kwargs | on_cpu)
        return args[0].copy_(drawn) if operation._schema.is_mutable and given else drawn.to(device)


@every_script
def test_same_draws_give_the_weights_that_they_give_on_the_cpu(script, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with DrawsOnTheCpu():
        runs = [train(script, **BRIEF, device=device).run_dir for device in ("cuda", "cpu")]
    torch.testing.assert_close(*(load(run / "model.pt")["policy"] for run in runs), atol=1e-4, rtol=1e-3)


@every_script
def test_same_seed_gives_the_same_weights(script):
    runs = [train(script, device="cuda").run_dir for _ in range(2)]
    torch.testing.assert_close(*(load(run / "model.pt")["policy"] for run in runs), atol=0, rtol=0)


@every_script
def test_cpu_run_resumes_on_cuda(script):
    train(script, device="cpu", run_dir="run")
    script.train(script.Args(resume="run", device="cuda", total_timesteps=512))
    assert load("run/model.pt")["step"] >= 512


@sampled()
def test_run_opens_on_a_machine_without_a_gpu(script):
    train(script, device="auto", hidden_size=GPU_WIDTH, run_dir="run")
    assert json.loads(Path("run/config.json").read_text())["device"] == "cuda"
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    python("-m", "evals", "--model-path", "run", "--eval-episodes", 1, env=no_gpu)
    python(script.__file__, "--resume", "run", "--total-timesteps", 512, env=no_gpu)
    assert load("run/model.pt")["step"] >= 512


@scripts_where(compiles)
def test_captured_update_matches_the_eager_one(script, monkeypatch):
    from torch._dynamo.utils import counters
    from torch._inductor import config

    launches, launch = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: launches.append(graph) or launch(graph))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    counters.clear()
    with config.patch(fallback_random=True):
        captured = train(script, **BRIEF, compile=True, device="cuda").policy.state_dict()
    assert not counters["graph_break"] and not counters["inductor"]["cudagraph_skips"]
    assert len(set(launches)) == Path(script.__file__).read_text().count("@run.compile")
    eager = train(script, **BRIEF, device="cuda").policy.state_dict()
    torch.testing.assert_close(captured, eager, atol=1e-3, rtol=1e-2)


def test_frames_travel_as_bytes_from_pinned_memory(monkeypatch):
    sent, send = [], torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda x, *a, **k: sent.append(x) or send(x, *a, **k))
    train(dqn_atari, device="cuda", eval_episodes=0)
    frames = [x for x in sent if x.is_cpu and x.shape[-2:] == (36, 36)]
    assert frames and all(x.dtype == torch.uint8 and x.is_pinned() for x in frames)


DRAWS = """
import json
import gymnasium as gym, solorl, torch
from algos import ppo

draws = {"env": [], "script": []}

class Noisy(gym.Wrapper):
    def step(self, action):
        draws["env"].append(torch.rand((), device="cuda").item())
        return super().step(action)

args = solorl.Args(env=lambda: Noisy(gym.make("CartPole-v1")), num_envs=1, eval_episodes=0, save_model=False)
with solorl.Run(args, script=ppo.SCRIPT) as run:
    run.keep(torch.nn.Linear(4, 1).to(run.device))
    run.envs.reset()
    draws["env"].clear()
    for _ in range(4):
        run.envs.step(torch.zeros(1, 1, dtype=torch.int64, device=run.device))
        draws["script"].append(torch.rand((), device=run.device).item())
print(json.dumps(draws))
"""


def test_environment_draws_numbers_of_its_own_on_the_gpu():
    """In a new process, where CUDA has not yet started when the run does."""
    first, second = (json.loads(python("-c", DRAWS).stdout) for _ in range(2))
    assert first == second and len({*first["env"], *first["script"]}) == 8
