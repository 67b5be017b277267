from .models import evaluate, load_policy, make_env
from .predict import Model, load

__all__ = ["Model", "evaluate", "load", "load_policy", "make_env"]
