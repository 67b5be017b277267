"""--init-from: starting a new run from a trained policy."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, cast

import torch
from torch import nn

from solorl.flags.config import by_flag
from solorl.flags.history import VALUE_FAMILIES
from solorl.flags.ranges import flag
from solorl.flags.stored import given_names
from solorl.models.opening import matches_fingerprint, read_model
from solorl.nn.scaling import Normalizer
from solorl.spaces.spaces import Spaces
from solorl.system.errors import UserError, note

NETWORK_FLAGS = {"hidden_size", "num_layers", "activation", "norm_reward"}
# With another value of these the weights would load and act as before, and then learn wrongly.
BUILT_INTO_WEIGHTS = {"norm_obs", "v_min", "v_max", "n_atoms"}
REWARDS = "reward_normalizer."


def keep_typed_flags(args: Any, words: list[str]) -> None:
    """The parser gives `Args` every flag, but only those on the command line were asked for."""
    vars(args)["_given"] -= NETWORK_FLAGS - dict(by_flag(words)).keys()


def fit_args_to_model(args: Any) -> None:
    """The network's flags follow the model's, unless they are given."""
    theirs = (model := read_model(args.init_from))["args"]
    if model["family"] not in VALUE_FAMILIES:  # no other policy depends on the units of rewards
        theirs.pop("norm_reward", None)
    for name in sorted((NETWORK_FLAGS - given_names(args) | BUILT_INTO_WEIGHTS) & vars(args).keys() & theirs.keys()):
        ours, value = getattr(args, name), theirs[name]
        if ours == value or {type(ours), type(value)} not in ({type(ours)}, {int, float}):
            continue
        words = flag("no_" * (not value) + name) if isinstance(value, bool) else f"{flag(name)} {value}"
        if name in BUILT_INTO_WEIGHTS and ours != getattr(type(args), name, ours):
            raise UserError(f"The weights of {args.init_from} hold only with {words}. Leave that flag out.")
        setattr(args, name, value)
        note(f"Note: this run has {words}, as {args.init_from} does.")
    args.__post_init__()


def start_from(path: str, policy: nn.Module, others: Iterable[object], spaces: Spaces) -> None:
    """Other modules of the policy's class are its target network, population or opponents, and start the same."""
    model = read_model(path)
    if (trained_on := Spaces.from_stored(model["spaces"])) != spaces:
        raise UserError(f"--init-from {path} needs {trained_on}, but this environment has {spaces}.")
    # The statistics of rewards are this run's own, and those of observations may be.
    fresh = {name: deepcopy(part) for name, part in policy.named_modules() if isinstance(part, Normalizer)}
    advice = f"It was trained by {model['algorithm']}.py: use a script and flags that give the same network."
    try:
        # A script may hold the deviation and the bounds itself, or in an ActionDistribution.
        own = {name.removeprefix("distribution."): name for name in policy.state_dict()}
        given = {own.get(k.removeprefix("distribution."), k): v for k, v in model["policy"].items() if REWARDS not in k}
        policy.load_state_dict(given | {k: v for k, v in policy.state_dict().items() if REWARDS in k})
    except RuntimeError as error:
        raise UserError(f"The weights of {path} do not fit this policy. {advice}") from error
    if not matches_fingerprint(deepcopy(policy).cpu().eval(), model["fingerprint"]):
        raise UserError(f"With the weights of {path}, this policy gives other outputs than it did. {advice}")
    weights = policy.state_dict()
    if ignored := sum(int(std.isinf().sum()) for name, std in weights.items() if name.endswith("normalizer.std")):
        note(
            f"Warning: {ignored:,} of the observation's numbers never varied in the data of {path}, so their weights "
            "are untrained. If they vary in this run, the policy's behaviour may change at once."
        )
    with torch.no_grad():
        for other in nn.ModuleList(other for other in others if isinstance(other, nn.Module)).modules():
            if isinstance(other, type(policy)):
                for name, tensor in other.state_dict().items():
                    tensor.copy_(weights[name])
                for name, part in fresh.items():
                    cast(Normalizer, other.get_submodule(name)).inherit(part)
