"""python -m evals.td3_eval --model-path PATH"""

from dataclasses import dataclass

from evals import cli


@dataclass(kw_only=True)
class Flags(cli.Flags):
    """Load a model of the TD3 family and evaluate it."""

    stochastic: bool = False
    """add exploration noise as in training, if the script uses any"""


if __name__ == "__main__":
    cli.main(Flags, family="td3")
