"""What is done for speed without being asked: it is decided alike every time, and changes no more than the rounding."""

import json
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import ANY_SCRIPT, load, same_weights, train

import solorl
from algos import dqn, ppo
from solorl import speedups, threads
from solorl.budget import Clock
from solorl.cli import parse
from solorl.device import fills_a_gpu
from solorl.nn.compile import compile_update
from solorl.nn.precision import has_faster_float32, with_faster_float32

CPU = torch.device("cpu")


def config_of(result):
    return json.loads((result.run_dir / "config.json").read_bytes())


@pytest.fixture
def compiled(monkeypatch):
    """The names of the updates that are handed to the compiler, which here repays 20 calls."""
    names = []
    monkeypatch.setattr(speedups, "SECONDS_TO_COMPILE", 20 * speedups.SAVED_PER_CALL)
    monkeypatch.setattr(speedups, "SAVED_PER_NUMBER", 0)
    monkeypatch.setattr(speedups, "what_compiling_lacks", lambda _: "")
    monkeypatch.setattr(speedups, "compile_update", lambda update, *_, **__: names.append(update.__name__) or update)
    return names


def run_of(updates, **flags):
    sizes = {"num_envs": 1, "train_frequency": 2, "learning_starts": 10, "total_timesteps": 10 + 2 * updates}
    return train(dqn, **sizes, eval_episodes=0, **flags)


@pytest.mark.parametrize(
    ("updates", "flags", "expected"),
    [
        (18, {}, []),
        (24, {}, ["update"]),
        (24, {"compile": False}, []),
        (24, {"max_seconds": 1e6}, []),
        (44, {"max_seconds": 1e6}, ["update"]),
    ],
)
def test_count_of_updates_decides(updates, flags, expected, compiled):
    assert config_of(run_of(updates, **flags))["compiled"] == compiled == expected


def test_convolutions_are_left_as_they_are(compiled):
    assert (
        config_of(run_of(24, env_id="pixel_probes:DrawnCue-v0", env_kwargs={"actions": "discrete"}))["compiled"] == []
    )


def test_resumed_run_compiles_what_it_had_however_little_is_left(compiled):
    folder = run_of(24).run_dir
    dqn.train(dqn.Args(resume=str(folder), total_timesteps=62))
    assert compiled == ["update"] * 2


def test_run_without_a_compiler_goes_on_and_says_so_once(compiled, monkeypatch, capsys):
    monkeypatch.setattr(speedups, "what_compiling_lacks", lambda _: "a C++ compiler")
    assert same_weights(run_of(24).run_dir, run_of(24, compile=False).run_dir)
    assert not compiled and capsys.readouterr().err.count("That needs a C++ compiler") == 1


@pytest.mark.parametrize("optimizer_of", [solorl.Adam, lambda layer, lr: torch.optim.SGD(layer.parameters(), lr)])
def test_function_that_takes_no_step_keeps_its_gradient(compiled, optimizer_of):
    args = solorl.Args(total_timesteps=40, eval_episodes=0, save_model=False)
    with solorl.Run(args, script=ANY_SCRIPT) as run:
        run.keep(layer := torch.nn.Linear(4, 1), optimizer=(optimizer := optimizer_of(layer, lr=0.01)))

        @run.compile
        def loss_of(obs):
            return layer(obs).square().sum()

        @run.compile
        def update(obs):
            solorl.minimize(layer(obs).square().sum(), optimizer)

        obs = run.envs.reset()
        while run.unfinished():
            obs = run.envs.step(torch.zeros(1, 1, dtype=torch.int64)).obs
            solorl.minimize(loss_of(obs), optimizer)
            update(obs)
    assert compiled == ["update"]


def test_run_goes_on_if_the_compiler_has_no_cache(compiled, monkeypatch, capsys):
    monkeypatch.setattr(speedups, "compile_update", Mock(side_effect=PermissionError))
    assert config_of(run_of(24))["compiled"] == [] and "so it runs uncompiled" in capsys.readouterr().err


def test_large_batches_repay_in_fewer_updates():
    def saved(rows):
        forecast, clock = speedups.Forecast({"network": torch.nn.Linear(4, 64)}, False), Clock(102)
        for clock.now in (1, 2):
            seconds = forecast.seconds_saved(clock, [torch.ones(rows, 4), torch.ones(rows)])
        return seconds

    assert [saved(32), saved(32_000)] == pytest.approx([100 * (1e-3 + 3e-9 * rows * 64) for rows in (32, 32_000)])


@pytest.mark.parametrize("word", ["--compile", "--compile=True", "--no-compile", "--compile False"])
def test_switch_with_no_default_is_typed_as_any_other(word):
    assert parse(ppo.Args, word.split()).compile is (word in ("--compile", "--compile=True"))


@pytest.mark.thorough
def test_update_that_cannot_be_compiled_whole_runs_once_for_each_call():
    failures = []
    total = torch.zeros(())

    def update():
        total.add_(1)
        print("halfway")
        return total

    optional = compile_update(update, CPU, {}, lambda: failures.append(1))
    assert [optional().item() for _ in range(3)] == [1, 2, 3]
    assert failures == [1]


@pytest.mark.thorough
@pytest.mark.skipif(bool(speedups.what_compiling_lacks("cpu")), reason="needs a C++ compiler")
def test_run_that_compiles_on_its_way_learns_as_one_that_does_not(monkeypatch, capsys):
    monkeypatch.setattr(speedups, "SECONDS_TO_COMPILE", 20 * speedups.SAVED_PER_CALL)
    fast, plain = run_of(30), run_of(30, compile=False)
    assert config_of(fast)["compiled"] == ["update"] and "cannot compile" not in capsys.readouterr().err
    torch.testing.assert_close(*(load(run.run_dir / "model.pt")["policy"] for run in (fast, plain)))


@pytest.mark.slow
def test_compiled_update_leaves_its_gradient():
    optimizer = solorl.Adam(layer := torch.nn.Linear(1, 1), lr=0.1)
    update = compile_update(lambda x: solorl.minimize(layer(x).sum(), optimizer), CPU, {}, pytest.fail)
    for x in (2.0, 3.0, 4.0):
        update(torch.tensor([[x]]))
        assert layer.weight.grad == x


def test_faster_products_keep_every_digit_and_their_setting_to_themselves():
    before, (a, b) = torch.backends.mkldnn.matmul.fp32_precision, torch.randn(2, 256, 256)
    product = with_faster_float32(torch.mm) if has_faster_float32(CPU) else torch.mm
    torch.testing.assert_close(product(a, b).double(), a.double() @ b.double(), atol=2e-4, rtol=0)
    assert torch.backends.mkldnn.matmul.fp32_precision == before


@pytest.mark.parametrize(
    ("flags", "has_images", "fills"),
    [
        ({"hidden_size": 64}, False, False),
        ({"hidden_size": 64}, True, True),
        ({"hidden_size": 64, "critic_hidden_size": 256}, False, True),
        ({"hidden_size": 64, "num_envs": 1024}, False, True),
        ({}, False, True),
    ],
)
def test_gpu_is_for_large_work(flags, has_images, fills):
    assert fills_a_gpu({"num_envs": 8} | flags, has_images) == fills


def test_small_run_leaves_the_gpu_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr("solorl.run.pick_device", lambda *_: torch.device("cuda"))
    assert config_of(train(ppo, device="auto"))["device"] == "cpu"
    assert "too small to gain from the GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("layer", "asked", "recorded", "rounds"),
    [("Conv2d", "auto", "tf32", True), ("Conv2d", "fp32", "fp32", False), ("Linear", "auto", "fp32", True)],
)
def test_config_says_whether_a_gpu_rounds_convolutions(layer, asked, recorded, rounds):
    args, kept = SimpleNamespace(compile=None, precision=asked), {"policy": getattr(torch.nn, layer)(1, 1, 1)}
    own = speedups.Speedups(args, torch.device("cuda"), kept, None, False, False, [], print, dict)
    with ExitStack() as cleanup:
        assert own.settle(cleanup)["precision"] == recorded and torch.backends.cudnn.allow_tf32 == rounds
    assert torch.backends.cudnn.allow_tf32


def test_crowded_run_takes_one_thread_for_a_while(monkeypatch):
    now, times = [0.0], np.zeros(2)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(threads, "_time_on_and_off_cores", times.copy)

    def threads_after(seconds, waited):
        now[0] += seconds
        times[:] += [seconds, waited]
        crowding.gives_way()
        return torch.get_num_threads()

    with threads.torch_threads(4):
        crowding = threads.Crowding()
        spans = [(1, 0.1), (0.5, 0.5), (1.5, 0.5), (59, 0), (2, 60), (1, 0)]
        assert [threads_after(*span) for span in spans] == [4, 4, 1, 1, 4, 4]


@pytest.mark.parametrize("asked", [None, 2])
def test_only_threads_that_were_not_asked_for_give_way(asked, monkeypatch, capsys):
    monkeypatch.setattr("solorl.run.threads_that_fit", lambda *_: 2)
    monkeypatch.setattr(threads.Crowding, "gives_way", lambda _: True)
    run_of(4, torch_threads=asked)
    assert capsys.readouterr().err.count("takes one thread") == (not asked)
