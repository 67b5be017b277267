"""--compile and --device must change the speed and nothing else."""

import json
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from support import BRIEF, compiles, every_script, load, needs_cuda, python, sampled, scripts_where, train
from torch.utils._python_dispatch import TorchDispatchMode

import evals
import solorl
from algos import sac
from solorl.nn.compile import compile_update
from solorl.threads import threads_that_fit, torch_threads

CUDA = torch.device("cuda")
ACCELERATORS = [
    pytest.param("cuda", marks=needs_cuda),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")),
]


@pytest.mark.slow
@scripts_where(compiles)
def test_compiled_run_matches_the_eager_one(script):
    from torch._dynamo.utils import counters

    updates = Path(script.__file__).read_text().count("@run.compile")
    torch.compiler.reset()
    counters.clear()
    compiled = train(script, **BRIEF, compile=True).policy.state_dict()
    assert counters["stats"]["unique_graphs"] == updates and not counters["graph_break"]
    torch.testing.assert_close(compiled, train(script, **BRIEF).policy.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@scripts_where(compiles)
def test_capture_would_find_all_that_an_update_changes_at_a_fixed_address(script, monkeypatch):
    """The compiler's condition for a CUDA graph, checked by taking the CUDA route on the CPU."""
    from torch._dynamo.backends.common import aot_autograd

    changed, fixed = set(), set()

    def inspect(graph, inputs):
        found = torch._guards.TracingContext.get().fw_metadata
        changed.update((id(graph), i) for i, info in enumerate(found.input_info) if info.mutates_data)
        fixed.update((id(graph), i) for i in found.static_input_indices)
        return graph

    backend, compile_with = aot_autograd(fw_compiler=inspect, keep_inference_input_mutations=True), torch.compile
    monkeypatch.setattr(torch, "compile", lambda update, **_: compile_with(update, backend=backend))
    monkeypatch.setattr("solorl.speedups.compile_update", lambda update, _, kept: compile_update(update, CUDA, kept))
    torch.compiler.reset()
    routed = train(script, **BRIEF, compile=True).policy.state_dict()
    assert changed and changed <= fixed
    torch.testing.assert_close(routed, train(script, **BRIEF).policy.state_dict(), atol=1e-4, rtol=1e-3)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        is_index = operation is torch.ops.aten.index.Tensor  # its shape depends on the data only for a boolean index
        if not (is_index and all(index is None or index.dtype == torch.int64 for index in args[1])):
            self.operations.append((operation, getattr(result, "shape", None)))
        return result


@sampled(compiles)
def test_updates_have_fixed_shapes_and_read_nothing_back(script, monkeypatch):
    """What a CUDA graph needs of them, seen on the CPU."""
    traces = defaultdict(set)

    def recorded(run, update):
        def call(*given):
            with Recorder() as recorder:
                charts = update(*given)
            traces[update].add(tuple(recorder.operations))
            return charts

        return call

    monkeypatch.setattr(solorl.Run, "compile", recorded)
    monkeypatch.setattr(solorl.SOAP, "after_step", lambda _: None)  # it comes after the graph
    train(script)
    assert traces
    for trace, *others in traces.values():
        tags = {tag for operation, _ in trace for tag in operation.tags}
        assert not others and not tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@pytest.mark.parametrize(
    ("width", "asked", "limit", "threads"), [(32, None, 8, 1), (256, None, 8, 4), (256, None, 3, 3), (32, 2, 1, 2)]
)
def test_thread_count_fits_the_network(width, asked, limit, threads, monkeypatch):
    monkeypatch.setattr("solorl.run.usable_cores", lambda: 16)
    with torch_threads(limit):
        run_dir = train(sac, hidden_size=width, torch_threads=asked, total_timesteps=4, eval_episodes=0).run_dir
        assert torch.get_num_threads() == limit
    assert json.loads((run_dir / "config.json").read_text())["torch_threads"] == threads


@pytest.mark.parametrize(("copies", "threads"), [(511, 1), (1024, 4)])
def test_many_copies_get_more_threads(copies, threads):
    assert threads_that_fit([torch.nn.Linear(64, 64)], 8, copies) == threads


@every_script
@pytest.mark.parametrize("device", ACCELERATORS)
def test_accelerated_run_reloads_and_resumes_on_the_cpu(script, device):
    result = train(script, device=device, run_dir="run")
    assert evals.evaluate("run", eval_episodes=2) == result.evaluation
    script.train(script.Args(resume="run", device="cpu", total_timesteps=512))
    assert load("run/model.pt")["step"] >= 512


ON_THE_MOCK_DEVICE = """
import mock_device, pytest
from support import OFFLINE_SCRIPTS, SCRIPTS, edited, has_flag, train
from test_offline import record, train as train_offline
from algos import ars, dqn_atari

for script in SCRIPTS:
    if not has_flag(script, "lstm_size"):  # its cell has a kernel of its own on every device but the CPU
        run_dir = train(script, device="auto", total_timesteps=128).run_dir
        script.train(script.Args(resume=str(run_dir), total_timesteps=192))
mock_device.READS.clear()
train(dqn_atari, device="auto", total_timesteps=64, eval_episodes=0)
assert mock_device.READS and all(len(shape) < 3 for shape in mock_device.READS)  # no frames
dataset = record("Pendulum-v1", max_episode_steps=10)
for script in OFFLINE_SCRIPTS:
    train_offline(script, dataset=dataset, device="auto")
with pytest.raises(RuntimeError, match="two devices"):
    train(edited(ars, ", device=run.device", "", "faulty.py"), device="auto")
"""


@pytest.mark.thorough
def test_scripts_keep_their_tensors_on_the_device():
    assert "Training on mock" in python("-c", ON_THE_MOCK_DEVICE).stderr
