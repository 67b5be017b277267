from .args import (
    Args,
    CostArgs,
    Count,
    Depth,
    Fraction,
    Limit,
    NonNegative,
    OfflineArgs,
    Rate,
    Repeats,
    Size,
    Whole,
    Width,
)
from .budget import by_budget
from .cli import main
from .costs import EpisodicCost, costs_of
from .envs.vector import Envs, Step
from .errors import NonFiniteError, UserError
from .evaluation import Evaluation, Player
from .integrations.atari import PixelArgs
from .integrations.games import GameArgs, GameEnvs
from .integrations.search import Position, SearchArgs, SearchEnvs
from .integrations.team_schema import agents_obs
from .integrations.teams import TeamArgs, TeamEnvs, TeamTransition
from .nn.distributions import ActionDistribution, ActionScaler, any_allowed
from .nn.encoder import Encoder
from .nn.ensemble import StackedLinear, member_weights, set_member_weights, stacked
from .nn.normalize import Normalizer, ObsNormalizer
from .nn.optim import Adam, RMSProp, StackedAdam, minimize, scale_lr
from .nn.recurrent import Memory
from .nn.rewards import RewardNormalizer, RewardScaler
from .nn.soap import SOAP
from .offline import OfflineRun
from .population import Episodes, Lineage, play_episodes
from .records import Transition, map_fields, minibatches, stack
from .replay.buffer import Replay
from .replay.dataset import Dataset
from .replay.hindsight import Hindsight
from .replay.prioritized import Priorities
from .result import Result
from .run import Run
from .script import Script
from .spaces import Spaces
from .tools.advice import check

__all__ = [
    "SOAP",
    "ActionDistribution",
    "ActionScaler",
    "Adam",
    "Args",
    "CostArgs",
    "Count",
    "Dataset",
    "Depth",
    "Encoder",
    "Envs",
    "Episodes",
    "EpisodicCost",
    "Evaluation",
    "Fraction",
    "GameArgs",
    "GameEnvs",
    "Hindsight",
    "Limit",
    "Lineage",
    "Memory",
    "NonFiniteError",
    "NonNegative",
    "Normalizer",
    "ObsNormalizer",
    "OfflineArgs",
    "OfflineRun",
    "PixelArgs",
    "Player",
    "Position",
    "Priorities",
    "RMSProp",
    "Rate",
    "Repeats",
    "Replay",
    "Result",
    "RewardNormalizer",
    "RewardScaler",
    "Run",
    "Script",
    "SearchArgs",
    "SearchEnvs",
    "Size",
    "Spaces",
    "StackedAdam",
    "StackedLinear",
    "Step",
    "TeamArgs",
    "TeamEnvs",
    "TeamTransition",
    "Transition",
    "UserError",
    "Whole",
    "Width",
    "agents_obs",
    "any_allowed",
    "by_budget",
    "check",
    "costs_of",
    "main",
    "map_fields",
    "member_weights",
    "minibatches",
    "minimize",
    "play_episodes",
    "scale_lr",
    "set_member_weights",
    "stack",
    "stacked",
]
