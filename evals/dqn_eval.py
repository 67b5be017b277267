"""python -m evals.dqn_eval --model-path PATH"""

from dataclasses import dataclass

from evals import cli
from solorl import Fraction


@dataclass(kw_only=True)
class Flags(cli.Flags):
    """Reload a model of the DQN family and rerun episodes."""

    epsilon: Fraction = 0.0
    """the chance of a random action at each step"""


if __name__ == "__main__":
    cli.main(Flags, family="dqn")
