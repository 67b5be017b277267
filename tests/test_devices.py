"""--compile and --device must change the speed and nothing else."""

import pytest
import torch
from support import every_script, load, train

import evals

ACCELERATORS = [
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")),
]


@pytest.mark.slow
@every_script
def test_compiled_run_matches_the_eager_one(script):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    compiled = train(script, compile=True).policy.state_dict()
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    torch.testing.assert_close(compiled, train(script).policy.state_dict(), atol=1e-4, rtol=1e-3)


@every_script
@pytest.mark.parametrize("device", ACCELERATORS)
def test_accelerated_run_reloads_and_resumes_on_the_cpu(script, device):
    result = train(script, device=device, run_dir="run")
    assert evals.evaluate("run", eval_episodes=2) == result.evaluation
    script.train(script.Args(resume="run", device="cpu", total_timesteps=512))
    assert load("run/model.pt")["step"] == 512
