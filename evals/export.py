"""python -m evals.export --model-path PATH --output policy.onnx"""

from dataclasses import dataclass
from pathlib import Path

from solorl.cli import clean_exit, parse


@dataclass(kw_only=True)
class Flags:
    """Export a model's deterministic policy to ONNX, including its observation normalisation and action scaling."""

    model_path: str
    """a model file, a run folder, or hf://OWNER/NAME[@REVISION] for the Hugging Face Hub"""
    output: Path
    """the .onnx file to write"""
    script: str | None = None
    """path of the script that trained the model, if that was an edited copy; the file is executed"""
    deterministic: bool = False
    """export even a model that needs sampled actions to do well under a cost limit"""


def main() -> None:
    with clean_exit():
        flags = parse(Flags)
        from evals.onnx_files import export  # imported late, so that --help does not load torch

        description = export(flags.model_path, flags.output, script=flags.script, deterministic=flags.deterministic)
        print(f"Wrote {flags.output}\n{description}")


if __name__ == "__main__":
    main()
