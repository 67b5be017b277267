import os
import secrets
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import probes
import pytest
import torch
from hypothesis import settings

from solorl.errors import CALLER

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)
if os.environ.get("SOLORL_TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # else --device auto would move tests that read tensors off the CPU


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Every test works in an empty folder, finds the probes from subprocesses too, and keeps W&B off the network."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # runs add their folder to it
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # tests run side by side
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setattr(CALLER, "is_a_command", True)  # tests match messages as they are written, with flags
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


@pytest.fixture
def tripwire(monkeypatch):
    def arm(step, trouble):
        probes.STEPS.clear()
        monkeypatch.setenv("TRIPWIRE", f"{step} {trouble}")

    return arm


@pytest.fixture
def ray_address(own_folder, monkeypatch, tmp_path_factory):
    """A cluster that was started elsewhere, and so has nothing of the test's folder."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # else Ray turns 127.0.0.1 into the network's address
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    options = {
        "cwd": tmp_path_factory.mktemp("cluster"),
        "env": os.environ | {"SOLORL_TEST_CLUSTER": "1"},
        "text": True,
    }
    with subprocess.Popen([sys.executable, "-m", "ray_cluster"], stdin=PIPE, stdout=PIPE, **options) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address
