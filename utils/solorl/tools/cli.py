"""solorl COMMAND [FLAGS]"""

import importlib
import sys

from solorl.args import check_ranges
from solorl.cli import clean_exit, parse
from solorl.errors import UserError

COMMANDS = {
    "check": "find problems in an environment, and suggest a training command",
    "sweep": "train every combination of scripts, environments, seeds and flag values",
    "tune": "tune a script's hyperparameters with Optuna",
    "report": "plot and compare runs",
    "bundle": "pack a run's code and flags into an archive that trains by itself",
    "import-sb3": "convert a Stable-Baselines3 model",
    "torchrun": "train one model in several processes on this machine",
}


def main() -> None:
    name, *words = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print("usage: solorl COMMAND --help", *(f"  {name:12}{job}" for name, job in COMMANDS.items()), sep="\n")
        return
    with clean_exit():
        if name not in COMMANDS:
            raise UserError(f"There is no command {name}. Choose from: {', '.join(COMMANDS)}.")
        tool = importlib.import_module(f"solorl.tools.{name.replace('-', '_')}")
        if hasattr(tool, "split"):
            words, more = tool.split(words)
            check_ranges(flags := parse(tool.Flags, words=words, program=f"solorl {name}"))
            sys.exit(tool.main(flags, more))
        cut = words.index("--") if "--" in words else len(words)
        passed_on = [words[cut + 1 :]] if hasattr(tool, "TAKES_SCRIPT_FLAGS") else []
        flags = parse(tool.Flags, words=words[:cut] if passed_on else words, program=f"solorl {name}")
        check_ranges(flags)
        sys.exit(tool.main(flags, *passed_on))
