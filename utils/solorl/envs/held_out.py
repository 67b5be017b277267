"""The environment that a run is evaluated in, where that is not the one that it trains in."""

from dataclasses import replace

from solorl.envs.given import name_of
from solorl.envs.source import EnvSource
from solorl.flags.args import Args
from solorl.flags.values import decoded, encoded
from solorl.spaces.spaces import Spaces
from solorl.system.errors import UserError


def held_out(source: EnvSource, args: Args) -> EnvSource:
    """Wrappers, reset options and the time limit carry over."""
    given, env_id = args.eval_env, args.eval_env_id
    kwargs = decoded(encoded(args.eval_env_kwargs or {}, "eval_env_kwargs"))
    source = replace(source, reference_returns=())
    if given is None and (env_id is None or (env_id == source.env_id and source.given is None)):
        return replace(source, env_kwargs=source.env_kwargs | kwargs)
    return replace(source, given=given, env_id=env_id or f"held-out {name_of(given)}", env_kwargs=kwargs)


def require_same_spaces(source: EnvSource, trained: Spaces) -> None:
    try:
        found = source.example().spaces
    except UserError as error:
        raise UserError(f"In the environment for evaluation: {str(error).replace('--env-', '--eval-env-')}") from error
    if found != trained:
        raise UserError(f"Training has {trained}, but the environment for evaluation, {source}, has {found}.")
