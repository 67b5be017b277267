"""python -m evals.sac_eval --model-path PATH"""

from dataclasses import dataclass

from evals import cli


@dataclass(kw_only=True)
class Flags(cli.Flags):
    """Load a model of the SAC family and evaluate it."""

    stochastic: bool = False
    """sample actions as in training, instead of acting deterministically"""


if __name__ == "__main__":
    cli.main(Flags, family="sac")
