"""Finds the scripts in algos/ and runs them at a small size, so that a new script gets the tests by existing."""

import ctypes
import dataclasses
import importlib
import json
import os
import pkgutil
import runpy
import shlex
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest import mock

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import algos
import solorl
from evals.scripts import import_script
from solorl.envs.backend import BackendRequest, SubEnv
from solorl.envs.make import EnvConfig
from solorl.integrations import envpool
from solorl.schema import schema_of

ROOT = Path(__file__).parent.parent
ALL_SCRIPTS = [importlib.import_module(f"algos.{module.name}") for module in pkgutil.iter_modules(algos.__path__)]
OFFLINE_SCRIPTS = [script for script in ALL_SCRIPTS if issubclass(script.Args, solorl.OfflineArgs)]
SCRIPTS = [script for script in ALL_SCRIPTS if script not in OFFLINE_SCRIPTS]

ANY_SCRIPT = solorl.Script(globals(), "ppo", ["discrete", "continuous"], masks=True, scales_rewards=True)
ONE_OF_EACH_KIND = ("ppo", "sac", "td3", "ars", "dqn_atari", "mappo", "ppo_selfplay")  # of Args and of evaluation
DEVICE = os.environ.get("SOLORL_TEST_DEVICE", "cpu")
# A script takes those of these that it has a flag for.
SMALL = {
    "device": DEVICE,
    "total_timesteps": 256,
    "num_envs": 4,
    "num_steps": 16,
    "num_minibatches": 2,
    "update_epochs": 4,
    "learning_starts": 64,
    "train_frequency": 8,
    "batch_size": 32,
    "target_network_frequency": 64,
    "hidden_size": 32,
    "critic_hidden_size": 32,
    "renorm_starts": 16,
    "eval_episodes": 2,
    "frame_size": 36,
    "lstm_size": 16,
    "memory_length": 8,
    "channels": 8,
    "num_simulations": 4,
    "eval_simulations": 4,
    "cost_limit": float("inf"),  # the probes have no cost, and test_lagrangian.py has its own
    "population_size": 4,
    "num_directions": 2,
    "top_directions": 2,
    "pool_size": 2,
    "hindsight_share": 0,  # the probes have no goals, and test_hindsight.py has its own
    "log_info": (),
}
# CEM-RL starts Adam afresh in each generation, and its first steps blow up the rounding of a tiny gradient.
BRIEF = {"precision": "fp32", "updates_per_step": 0.05}


def name_of(script):
    return Path(script.__file__).stem


def has_flag(script, name):
    return name in {field.name for field in dataclasses.fields(script.Args) if field.init}


def action_kind(script):
    return script.SCRIPT.actions[0]


def sees_pixels(script):
    return issubclass(script.Args, solorl.PixelArgs)


def is_team(script):
    return issubclass(script.Args, solorl.TeamArgs)


def takes_turns(script):
    return issubclass(script.Args, solorl.GameArgs)


def takes_pettingzoo(script):
    return is_team(script) or takes_turns(script)


def plays_episodes(script):
    """Its passes are generations of whole episodes, and not equal numbers of steps."""
    return script.SCRIPT.family == "es"


def steps_together(script):
    return not plays_episodes(script)


def compiles(script):
    return "@run.compile" in Path(script.__file__).read_text()


def standard_env(script):
    if takes_turns(script):
        return "game_probes:LoneCartPole-v0"
    if is_team(script):
        return "team_probes:SoloCartPole-v0"
    if sees_pixels(script):
        return "pixel_probes:DrawnCartPole-v0"
    return "Pendulum-v1" if action_kind(script) == "continuous" else "CartPole-v1"


def scripts_where(condition):
    return pytest.mark.parametrize("script", list(filter(condition, SCRIPTS)), ids=name_of)


def slow_unless(quick):
    return [] if quick else [pytest.mark.slow]


def is_sample(script):
    """One script on rollouts and one on replay stand for all, where a test turns on shared code."""
    return name_of(script) in ("ppo_continuous", "dqn")


def quick_where(quick, among=None):
    """The scripts that meet `among`. Those that do not also meet `quick` wait for the slow run."""
    cases = [pytest.param(s, id=name_of(s), marks=slow_unless(quick(s))) for s in filter(among, SCRIPTS)]
    return pytest.mark.parametrize("script", cases)


def sampled(among=None):
    """The scripts that meet `among`. All but the sample wait for the thorough run."""
    later = [pytest.mark.thorough]
    cases = [pytest.param(s, id=name_of(s), marks=[] if is_sample(s) else later) for s in filter(among, SCRIPTS)]
    return pytest.mark.parametrize("script", cases)


def sees_rows(script):
    return not sees_pixels(script)


every_script = scripts_where(None)
every_script_in_slow_runs = quick_where(is_sample)
ASYNC = pytest.param("async", marks=pytest.mark.thorough)  # each worker takes seconds to start
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
UNDER_WINE = sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version")
needs_wandb = pytest.mark.skipif(UNDER_WINE, reason="Wine cannot load pydantic's library, which wandb imports")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA and SOLORL_TEST_DEVICE=cuda")
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
needs_envpool = pytest.mark.skipif(not importlib.util.find_spec("envpool"), reason="envpool has no wheel here")


def small(script, **overrides):
    settings = SMALL | {"env_id": standard_env(script), "env_backend": "sync", "max_episode_steps": 20} | overrides
    return {name: value for name, value in settings.items() if has_flag(script, name) and value is not None}


def on_probe(script, probe, actions=None, **env_kwargs):
    """The settings that put the script on an environment of probes.py."""
    kwargs = {"actions": actions or action_kind(script), **env_kwargs}
    env_id = f"pixel_probes:Drawn{probe}-v0" if sees_pixels(script) else f"probes:{probe}-v0"
    env_id = f"team_probes:Solo{probe}-v0" if is_team(script) else env_id
    env_id = f"game_probes:Lone{probe}-v0" if takes_turns(script) else env_id
    return {"env_id": env_id, "env_kwargs": kwargs, "max_episode_steps": None}


def train(script, **overrides):
    return script.train(script.Args(**small(script, **overrides)))


@contextmanager
def make_envs(args_type=solorl.Args, **settings):
    args = args_type(eval_episodes=0, save_model=False, **settings)
    with solorl.Run(args, script=ANY_SCRIPT) as run:
        run.keep(torch.nn.Identity())
        yield run.envs


def pool_of(env_id, copies=1, **flags):
    """The envpool backend, whether or not the id is a checked twin."""
    source = EnvConfig(env_id, obs_form="images", **flags)
    order = BackendRequest(solorl.Args(env_workers=1), source, source.example())
    return closing(envpool.start(order, list(map(SubEnv, range(copies)))))


def edited(script, old, new, name):
    source = Path(script.__file__).read_text()
    assert old in source
    Path(name).write_text(source.replace(old, new))
    return import_script(Path(name))


def flags(script, **overrides):
    words = []
    for name, value in small(script, **overrides).items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        words += ["--" + name.replace("_", "-"), *(value if value == () else [text])]
    return words


def python(*words, succeeds=True, **options):
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=600, **options)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done


def command(main, *words):
    """Run a command line's main function in this process, and give its exit status."""
    with mock.patch.object(sys, "argv", ["command", *map(str, words)]):
        try:
            main()
        except SystemExit as stop:
            return stop.code
    return 0


def solorl_command(*words):
    return command(lambda: runpy.run_module("solorl"), *words)


def evals_command(*words):
    return command(lambda: runpy.run_module("evals"), *words)


def spaces_of(env):
    """As a run in `env` would see them."""
    return schema_of(env).spaces


def by_path(fields):
    """From {"obs": {"speed": x}} to {"obs.speed": x}, as an exported model names its inputs."""
    nested = {name: field if isinstance(field, dict) else {"": field} for name, field in fields.items()}
    return {f"{name}.{key}".rstrip("."): x for name in nested for key, x in nested[name].items() if x is not None}


def script_command(script, *words):
    return command(lambda: solorl.main(script.train, script.Args), *words)


def load(path):
    return torch.load(path, weights_only=True)


def same_weights(first_run, second_run):
    first, second = (load(Path(run, "model.pt"))["policy"] for run in (first_run, second_run))
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def charts(run_dir):
    """{tag: [(step, value)]}, as TensorBoard's own loader reads it."""
    events = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def assert_shows_motion(path, frames):
    _, *images = imageio_ffmpeg.read_frames(str(path))
    first, *_, last = (np.frombuffer(image, np.uint8) for image in images)
    assert len(images) == frames and first.std() > 5 and (first != last).any()


@st.composite
def rollouts(draw):
    """[time, env] transitions in which `obs` and `next_obs` hold their own values."""
    shape = draw(st.integers(1, 12)), draw(st.integers(1, 4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    terminated, truncated = torch.rand(2, *shape, generator=generator) < draw(st.sampled_from([0, 0.2, 0.6]))
    value, reward, next_value = torch.randn(3, *shape, generator=generator)
    next_value[:-1] = torch.where((terminated | truncated)[:-1], next_value[:-1], value[1:])
    action = torch.zeros(*shape, 1, dtype=torch.int64)
    return solorl.Transition(value[..., None], action, reward, next_value[..., None], terminated, truncated)


def tensors_of(record):
    return {name: field for name, field in vars(record).items() if field is not None}


def processes_marked(variable):
    """The /proc folders of the other live processes that have `variable`, as NAME=value, in their environment."""
    marked = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if variable.encode() in (path / "environ").read_bytes().split(b"\0"):
                marked.append(path)
    return marked


def steps_of(points):
    return [step for step, _ in points]


def words_of(printed):
    """What a program gets when its user pastes `printed` into this platform's shell."""
    if sys.platform != "win32":
        return shlex.split(printed)
    echo = f'"{sys.executable}" -S -c "import json, sys; print(json.dumps(sys.argv[1:]))" {printed.strip()}'
    return json.loads(subprocess.check_output(echo, shell=True))


def wait_for(condition, process=None):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.1)
    return found


def final_evaluation(run_dir):
    """Its eval.json without the verdict, which `python -m evals` does not give."""
    stored = json.loads(Path(run_dir, "eval.json").read_text())
    return {key: value for key, value in stored.items() if key not in ("baselines", "warnings")}
