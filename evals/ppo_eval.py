"""python -m evals.ppo_eval --model-path PATH"""

from dataclasses import dataclass

from evals import cli


@dataclass(kw_only=True)
class Flags(cli.Flags):
    """Load a model of the PPO family and evaluate it."""

    stochastic: bool | None = None
    """sample actions as in training, instead of taking the most likely one;
    by default, only a model that needs it to do well under a cost limit does"""


if __name__ == "__main__":
    cli.main(Flags, family="ppo")
