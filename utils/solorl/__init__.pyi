from .data.dataset import Dataset
from .envs.adapters.games.source import GameArgs
from .envs.adapters.games.vector import GameEnvs
from .envs.adapters.pixels.source import PixelArgs
from .envs.adapters.teams.layout import agents_obs
from .envs.adapters.teams.source import TeamArgs
from .envs.adapters.teams.vector import TeamEnvs, TeamTransition
from .envs.episodes import Episodes, play_episodes
from .envs.vector import Envs, Step
from .flags.args import Args
from .flags.offline import OfflineArgs
from .flags.ranges import Count, Fraction, NonNegative, Whole, by_budget
from .models.evaluation import Evaluation
from .models.player import Player
from .nn.bounds import ActionScaler
from .nn.distributions import ActionDistribution, any_allowed
from .nn.encoding import Encoder, ObsNormalizer
from .nn.memory import Memory
from .nn.optim import Adam, minimize, scale_lr
from .nn.population import StackedAdam, member_weights, set_member_weights
from .nn.rewards import RewardNormalizer, RewardScaler
from .nn.rmsprop import RMSProp
from .nn.scaling import Normalizer
from .nn.stacking import StackedLinear, stacked
from .replay.hindsight import Hindsight
from .replay.priorities import Priorities
from .replay.storage import Replay
from .runs.lineage import Lineage
from .runs.main import main
from .runs.offline import OfflineRun
from .runs.result import Result
from .runs.run import Run
from .scripts.script import Script
from .spaces.fields import map_fields
from .spaces.records import Transition, minibatches, stack
from .spaces.spaces import Spaces
from .system.errors import NonFiniteError, UserError

__all__ = [
    "ActionDistribution",
    "ActionScaler",
    "Adam",
    "Args",
    "Count",
    "Dataset",
    "Encoder",
    "Envs",
    "Episodes",
    "Evaluation",
    "Fraction",
    "GameArgs",
    "GameEnvs",
    "Hindsight",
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
    "Priorities",
    "RMSProp",
    "Replay",
    "Result",
    "RewardNormalizer",
    "RewardScaler",
    "Run",
    "Script",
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
    "agents_obs",
    "any_allowed",
    "by_budget",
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
