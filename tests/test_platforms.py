"""What differs on other systems and devices, as far as it can be shown on this one."""

import sys
from types import SimpleNamespace

import pytest
import torch
from support import words_of

import solorl
from solorl import device as devices
from solorl import system
from solorl.errors import command_line, quote_for_cmd
from solorl.integrations import torchrun
from solorl.nn.compile import compile_update


def test_printed_command_gives_its_words_back():
    words = [
        "python",
        "a b",
        "",
        '{"a": "x&y|z", "b": [1]}',
        "%PATH%",
        "100%",
        '%%"%',
        "a^b<c>(d)",
        "C:\\my runs\\",
        'x\\"y',
        "$HOME's",
    ]
    assert words_of(command_line(*words)) == words


@pytest.mark.parametrize(
    ("word", "quoted"),
    [("runs\\a", "runs\\a"), ("a&b", '"a&b"'), ('{"a":1}', '"{""a"":1}"'), ("a b\\", '"a b\\\\"'), ("5%x", '"5"%"x"')],
)
def test_quoting_for_the_command_prompt(word, quoted):
    assert quote_for_cmd(word) == quoted


def test_draw_of_zero_picks_no_forbidden_or_impossible_action(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda x: x.copy_(torch.tensor([0.0, 0, 1])))
    distribution = solorl.ActionDistribution(solorl.Spaces(1, "", "discrete", 1, "", action_choices=(3,)))
    assert distribution.draw(torch.tensor([[0, -1e3, 0]]), torch.tensor([[False, True, True]]), stochastic=True) == 2


def test_any_allowed_is_uniform_over_what_is_allowed():
    torch.manual_seed(0)
    draws = solorl.any_allowed(torch.tensor([False, True, False, True, True]).expand(9000, -1))
    assert draws.shape == (9000, 1)
    assert draws.flatten().bincount().tolist() == pytest.approx([0, 3000, 0, 3000, 3000], rel=0.05)
    torch.manual_seed(0)
    assert draws.equal(torch.tensor([0.0, 1, 0, 1, 1]).repeat(9000, 1).multinomial(1))


@pytest.mark.parametrize(
    ("device", "capability", "has_triton", "message"),
    [
        ("mps", None, True, "the CPU or CUDA"),
        ("cuda", (6, 1), True, "capability 7.0"),
        ("cuda", (8, 0), False, "Triton"),
        pytest.param(
            "cuda",
            (8, 0),
            True,
            "a C compiler",
            marks=pytest.mark.skipif(sys.platform == "win32", reason="Triton brings one"),
        ),
    ],
)
def test_compile_names_what_it_lacks(device, capability, has_triton, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(devices, "find_spec", lambda _: has_triton)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(solorl.UserError, match=message):
        devices.pick_device(device, cuda=True, compiles=True)


@pytest.mark.thorough
def test_each_update_has_its_own_variants_and_says_when_they_run_out(monkeypatch, capsys):
    graphs, compile_with = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile_with(f, backend=lambda g, _: graphs.append(g) or g))
    for _ in range(10):
        update = compile_update(lambda x, name: x + len(name), devices.CPU, {})
        assert update(torch.ones(()), "a") == 2
    assert len(graphs) == 10 and "Warning" not in capsys.readouterr().err
    assert [update(torch.ones(()), "a" * n) for n in range(12)] == list(range(1, 13))
    assert capsys.readouterr().err.count("runs uncompiled") == 1


def test_torchrun_refuses_mps_and_does_without_nccl(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
        monkeypatch.setenv(name, "0")
    backends = []
    group = {"init_process_group": lambda name, timeout: backends.append(name), "destroy_process_group": list}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", str)
    for has_nccl in (bool, object):
        monkeypatch.setattr(torchrun, "distributed", SimpleNamespace(**group, is_nccl_available=has_nccl))
        with torchrun.Ranks().joined(torch.device("cuda")):
            pass
    assert backends == ["gloo", "cpu:gloo,cuda:nccl"]
    with pytest.raises(solorl.UserError, match="on MPS"), torchrun.Ranks().joined(torch.device("mps")):
        pass


def test_gpus_are_known_by_their_ids(monkeypatch):
    said = "GPU 0: NVIDIA H100 (UUID: GPU-aa-1)\nGPU 1: NVIDIA H100 (UUID: GPU-bb-2)\n"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(system.subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=said))
    assert system.visible_gpus() == ["GPU-aa-1", "GPU-bb-2"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert system.visible_gpus() == []
