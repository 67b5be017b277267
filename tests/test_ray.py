"""The ray backend, on a real Ray that stays on this machine."""

import importlib
import json
import os
import re
import sys
from pathlib import Path

import pytest
from support import (
    charts,
    flags,
    load,
    needs_envpool,
    on_probe,
    processes_marked,
    python,
    same_weights,
    steps_of,
    train,
)

from algos import ars, ppo
from solorl.integrations.ray import users_code

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

SIMULATOR = """
import os, pathlib, gymnasium, probes

class Sim(probes.Tripwire):
    def step(self, action):
        if os.path.exists(pathlib.Path(__file__).with_name("fuse.txt").read_text()) and probes.STEPS["Tripwire"] == 70:
            os._exit(9)
        return *super().step(action)[:4], {"is_copy": "elsewhere" not in __file__}

gymnasium.register("Sim-v0", "my_sim:Sim")
"""


def test_modules_in_the_working_directory_go_along_and_installed_ones_do_not(monkeypatch):
    Path("my_helper.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "my_helper", importlib.import_module("my_helper"))
    assert users_code(["gymnasium.wrappers"]) == [str(Path("my_helper.py").absolute())]


def test_users_package_reaches_a_cluster_and_a_dead_worker_leaves_a_run_that_resumes(ray_address, monkeypatch):
    (package := Path("elsewhere/my_sim")).mkdir(parents=True)
    (package / "__init__.py").write_text(SIMULATOR)
    (package / "fuse.txt").write_text(str(Path("fuse").absolute()))
    Path("fuse").touch()
    monkeypatch.setenv("PYTHONPATH", str(package.parent.absolute()), prepend=os.pathsep)
    settings = on_probe(ppo, "Cue") | {"env_id": "my_sim:Sim-v0", "env_backend": "ray", "ray_address": ray_address}
    settings["env_workers"] = 2
    died = python("-m", "algos.ppo", *flags(ppo, **settings, log_info="is_copy", run_dir="run"), succeeds=False)
    assert "A Ray worker died" in died.stderr and "--resume run" in died.stderr and "Traceback" not in died.stderr
    assert 64 < load("run/checkpoint.pt")["step"] < 256

    Path("fuse").unlink()
    python("-m", "algos.ppo", "--resume", "run")
    points = charts("run")
    assert steps_of(points["charts/episodic_return"]) == list(range(1, load("run/model.pt")["step"] + 1))
    assert {value for _, value in points["info/is_copy"]} == {1}


@needs_envpool
def test_private_ray_with_envpool_inside_trains_the_same_weights_and_leaves_no_process(monkeypatch):
    """ars.py steps only some of the environments."""
    monkeypatch.setenv("MARK", str(Path.cwd()))
    train(ars, env_backend="envpool", num_envs=5, run_dir="here")
    done = python(ars.__file__, *flags(ars, env_backend="ray", num_envs=5, env_workers=2, run_dir="there"))
    assert "steps its environments in envpool" in done.stderr and same_weights("here", "there")
    assert json.loads(Path("there/config.json").read_text())["env_backend"] == "ray"
    assert not processes_marked(f"MARK={Path.cwd()}")


def test_private_ray_listens_on_loopback_alone_and_has_no_dashboard(ray_address):
    processes = processes_marked("SOLORL_TEST_CLUSTER=1")
    sockets = {str(link.readlink()) for path in processes for link in path.glob("fd/*") if link.is_symlink()}
    table = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()[1:]]
    hosts = {row[1].split(":")[0] for row in table if f"socket:[{row[9]}]" in sockets}
    assert hosts and all(re.search("0100007F$|^0{24}01000000$", host) for host in hosts)
    assert not any(b"dashboard.py" in (path / "cmdline").read_bytes() for path in processes)


def test_missing_ray_gets_its_install_command():
    Path("ray.py").write_text("raise ModuleNotFoundError(name='ray')")
    done = python("-m", "algos.ppo", "--env-backend", "ray", succeeds=False)
    assert done.returncode == 2 and 'pip install ".[ray]"' in done.stderr
