"""python -m evals.dqn_eval --model-path PATH"""

from dataclasses import dataclass

from evals import cli
from solorl import Fraction


@dataclass(kw_only=True)
class Flags(cli.Flags):
    """Load a model of the DQN family and evaluate it."""

    epsilon: Fraction = 0.0
    """probability of a random action at each step"""


if __name__ == "__main__":
    cli.main(Flags, family="dqn")
