"""python -m evals.search_eval --model-path PATH"""

from dataclasses import dataclass

from evals import cli
from solorl.args import Whole


@dataclass(kw_only=True)
class Flags(cli.Flags):
    """Reload a model that searches, and replay games."""

    simulations: Whole | None = None
    """simulations for each move, in place of the run's --eval-simulations; 0 plays the network alone"""
    stochastic: bool = False
    """add the search's noise, as in training"""


if __name__ == "__main__":
    cli.main(Flags, family="search")
