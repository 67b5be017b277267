"""A script's entry point."""

import sys
from collections.abc import Callable

from solorl.flags.args import AnyArgs
from solorl.flags.cli import clean_exit, parse


def main(train: Callable[[AnyArgs], object], args_type: type[AnyArgs]) -> None:
    """Call `train` with the command line's flags, and report a mistake in them without a traceback."""
    with clean_exit():
        words, flags = sys.argv[1:], args_type.__dataclass_fields__
        if any(word.partition("=")[0] == "--config" for word in words):
            from solorl.flags.config import with_configs

            words = with_configs(words, flags)
        args = parse(args_type, words=words)
        if args.resume is not None or args.auto_resume:
            from solorl.runs.resume import stored_args

            args = parse(args_type, stored_args(args), words)
        if args.init_from:
            from solorl.runs.warm_start import keep_typed_flags

            keep_typed_flags(args, words)
        train(args)
