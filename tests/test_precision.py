"""--precision rounds the wide layers of updates, and nothing else."""

import json
from pathlib import Path

import pytest
import torch
from support import compiles, load, same_weights, sampled, train
from torch import nn

import evals
from algos import dqn, ppo, sac
from solorl.nn.precision import lowered_forwards, with_forwards
from solorl.tools.records import load_records

WIDE = {"hidden_size": 256, "critic_hidden_size": 256, "total_timesteps": 128}


def precision_of(run_dir):
    return json.loads((run_dir / "config.json").read_bytes())["precision"]


def test_first_and_last_layers_keep_every_digit():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    network.append(nn.Tanh())
    types, x = [], torch.randn(9, 3)
    for layer in network:
        layer.register_forward_hook(lambda _, given, result: types.append(result.dtype))
    lowered = with_forwards(network, lowered_forwards([network]))(x)
    exact = network(x)
    assert types == [torch.float32] * 2 + [torch.bfloat16] * 2 + [torch.float32] * 8
    torch.testing.assert_close(lowered, exact, atol=5e-3, rtol=0)
    gradients = (torch.autograd.grad(y.square().sum(), network[0].weight)[0].flatten() for y in (lowered, exact))
    assert torch.cosine_similarity(*gradients, 0) > 0.995


def test_networks_are_as_they_were_after_an_update_that_fails():
    network = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 1))
    with pytest.raises(RuntimeError, match="shapes"):
        with_forwards(network, lowered_forwards([network]))(torch.ones(1, 2))
    assert "forward" not in vars(network)


@sampled(compiles)
def test_only_updates_are_rounded(script):
    rounded = train(script, **WIDE, num_layers=3, precision="bf16")
    assert evals.evaluate(rounded.run_dir, eval_episodes=2) == rounded.evaluation
    assert all(weights.dtype != torch.bfloat16 for weights in load(rounded.run_dir / "model.pt")["policy"].values())
    exact = train(script, **WIDE, num_layers=3, precision="fp32").run_dir
    assert same_weights(rounded.run_dir, exact) == (precision_of(rounded.run_dir) == "fp32")


@pytest.mark.parametrize(
    ("script", "asked", "has_it", "taken"),
    [
        (sac, "auto", True, "bf16"),
        (sac, "auto", False, "fp32"),
        (sac, "fp32", True, "fp32"),
        (dqn, "auto", True, "fp32"),
    ],
)
def test_auto_needs_the_hardware_and_the_scripts_word(script, asked, has_it, taken, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_it}, raising=False)
    monkeypatch.setattr(script.SCRIPT, "bfloat16", script is sac)
    assert precision_of(train(script, **WIDE, precision=asked).run_dir) == taken


def test_narrow_networks_say_that_it_does_nothing(capsys):
    assert precision_of(train(ppo, precision="bf16").run_dir) == "fp32"
    assert "--precision bf16 does nothing" in capsys.readouterr().err


def test_reports_group_by_the_precision_that_was_used(monkeypatch):
    monkeypatch.setattr(sac.SCRIPT, "bfloat16", True)
    for seed, (asked, has_it) in enumerate([("auto", True), ("auto", False), ("fp32", True)]):
        monkeypatch.setattr("solorl.speedups.has_fast_bfloat16", lambda _, has_it=has_it: has_it)
        train(sac, **WIDE, precision=asked, seed=seed, run_dir=f"runs/{seed}")
    records = load_records([Path("runs")], None, [])
    assert sorted(record.variant for record in records) == ["sac precision=bf16", *["sac precision=fp32"] * 2]


def test_run_that_began_in_float32_goes_on_in_it(monkeypatch):
    monkeypatch.setattr("solorl.speedups.has_fast_bfloat16", lambda _: False)
    run_dir = train(sac, **WIDE).run_dir
    monkeypatch.setattr("solorl.speedups.has_fast_bfloat16", lambda _: True)
    sac.train(sac.Args(resume=str(run_dir), total_timesteps=160))
    assert precision_of(run_dir) == "fp32"
