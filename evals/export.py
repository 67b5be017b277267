"""python -m evals.export --model-path PATH --output policy.onnx"""

from dataclasses import dataclass
from pathlib import Path

from solorl.cli import clean_exit, parse


@dataclass(kw_only=True)
class Flags:
    """Write a model's deterministic policy as an ONNX file, with its normalisation and action scaling inside."""

    model_path: str
    """a model file, a run's folder or hf://OWNER/NAME[@REVISION]"""
    output: Path
    """the .onnx file to write"""
    script: str | None = None
    """the copied and edited script that trained the model"""


def main() -> None:
    with clean_exit():
        flags = parse(Flags)
        from evals.onnx_files import export  # only now, as --help needs no torch

        description = export(flags.model_path, flags.output, script=flags.script)
        print(f"Wrote {flags.output}\n{description}")


if __name__ == "__main__":
    main()
