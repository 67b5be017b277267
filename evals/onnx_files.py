"""Export a policy to ONNX, and check that the file gives the same actions."""

import logging
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evals.models import load_policy
from solorl.errors import UserError, import_extra
from solorl.evaluation import samples
from solorl.model import agreement, read_model
from solorl.records import by_path, nested
from solorl.spaces import Spaces
from solorl.system import write_bytes


class Deployed(nn.Module):
    """Wraps `Policy.act` for export: it takes this model's inputs, and returns actions in the environment's form."""

    def __init__(self, policy: Any, spaces: Spaces, names: list[str]) -> None:
        super().__init__()
        self.policy, self._spaces, self._names = policy, spaces, names
        each = list(spaces.agents.values()) or [spaces]
        starts = [[*own.action_start, *[0] * (spaces.action_size - len(own.action_start))] for own in each]
        self.start = nn.Buffer(torch.tensor(starts))
        self.is_whole = nn.Buffer(torch.tensor([[own.action_is_whole] for own in each]))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = nested(dict(zip(self._names, inputs, strict=True)))
        action, state = self.policy.act(given["obs"], given.get("state"), given.get("mask"))
        if action.is_floating_point():
            action = torch.where(self.is_whole, action.round(), action)
        action = action + self.start
        if parts := self._spaces.action_fields.values():
            columns = action.split([math.prod(part.shape) for part in parts], 1)
            shaped = [
                (own.reshape(own.shape[0], *part.shape), part.dtype) for own, part in zip(columns, parts, strict=True)
            ]
            actions = [own.float().round().long() if dtype == "int64" else own for own, dtype in shaped]
            return (*actions, *([] if state is None else [state]))
        if not self._spaces.agents:
            action = action.reshape(action.shape[0], *self._spaces.action_shape)
            action = action.long() if self._spaces.action_is_whole else action
        return (action,) if state is None else (action, state)


def export(
    path: str | Path, output: str | Path, *, script: str | Path | None = None, deterministic: bool = False
) -> str:
    """Check the export with onnxruntime, then write it. Returns a description of its inputs and outputs."""
    *_, onnxruntime = (import_extra(name, "onnx", "Export") for name in ("onnx", "onnxscript", "onnxruntime"))
    if (output := Path(output)).suffix != ".onnx":
        raise UserError(f"--output must end in .onnx, and {output} does not.")
    model, policy = read_model(path), load_policy(path, script=script)
    if samples(policy) and not deterministic:
        raise UserError(
            "This model samples its actions, which an export cannot do. Its deterministic policy did worse, and may "
            "break the cost limit. Check it with evals.ppo_eval --no-stochastic, and then add --deterministic."
        )
    spaces = Spaces.from_stored(model["spaces"])
    inputs = _example_inputs(policy, model, spaces)
    deployed = Deployed(policy, spaces, list(inputs)).eval()
    data = _to_onnx(deployed, {name: rows[:3].clone() for name, rows in inputs.items()}, spaces)

    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    unused = inputs.keys() - {entry.name for entry in session.get_inputs()}
    found = session.run(None, {name: rows.numpy() for name, rows in inputs.items() if name not in unused})
    with torch.no_grad():
        expected = deployed(*inputs.values())
    # Rounding can flip a near-tie between discrete actions, so those need not all agree.
    for ours, theirs in zip(expected, found, strict=True):
        if agreement(torch.from_numpy(np.asarray(theirs)), ours) < (
            1 if ours.is_floating_point() and not spaces.agents else 0.75
        ):
            raise UserError(
                "The exported policy gives different actions from the model, so nothing was written. "
                "Check that the policy does not branch on a tensor's values."
            )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(output, data)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}.") from error
    ends = (("Input", session.get_inputs()), ("Output", session.get_outputs()))
    return "\n".join(f"{kind} {entry.name}: {entry.type} {entry.shape}" for kind, own in ends for entry in own)


@torch.no_grad()
def _example_inputs(policy: Any, model: dict[str, Any], spaces: Spaces) -> dict[str, Tensor]:
    inputs, rows = by_path({"obs": (obs := model["fingerprint"]["obs"])}), len(model["fingerprint"]["actions"])
    if (state := policy.act(obs, None, None)[1]) is not None:
        if not torch.allclose(state, policy.act(obs, torch.zeros_like(state), None)[1]):
            raise UserError("Export needs a policy whose initial recurrent state is all zeros, and this one's is not.")
        inputs["state"] = state
    if model["has_masks"]:
        width = max(sum(own.action_choices) for own in spaces.agents.values() or [spaces])
        shape = (rows, len(spaces.agents), width) if spaces.agents else (rows, width)
        inputs["mask"] = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.7
    return inputs


def _to_onnx(deployed: Deployed, inputs: dict[str, Tensor], spaces: Spaces) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    batch = torch.export.Dim("batch")
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            deployed,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=([f"action.{name}" for name in spaces.action_fields] or ["action"])
            + ["next_state"] * ("state" in inputs),
            dynamic_shapes=(tuple({0: batch} for _ in inputs),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    graph.doc_string = f"A solorl policy for {spaces}."
    for node in graph.graph.node:
        del node.metadata_props[:]  # these hold tracebacks with local paths
    return graph.SerializeToString()
