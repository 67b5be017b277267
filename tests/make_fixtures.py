"""Write the saved runs that later releases must open: python tests/make_fixtures.py

Run it once for a new format version, or for a new script. It never replaces a fixture.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import torch
from support import ALL_SCRIPTS, OFFLINE_SCRIPTS, name_of, sees_pixels, solorl_command, train

import evals
from solorl import formats

FIXTURES = Path(__file__).resolve().parent / "fixtures"
DATA = FIXTURES / "pendulum-data"
NEEDLE = {"env_id": "goal_probes:GoalNeedle-v0", "hindsight_share": 0.8}
TASKS = {
    "mappo": {"env_id": "mpe2.simple_speaker_listener_v4"},  # for two kinds of agent
    "ppo": {"env_id": "Taxi-v4"},  # for masks
    "ppo_selfplay": {"env_id": "tictactoe_v3"},
    "alphazero": {"env_id": "tictactoe_v3"},
    "ppo_lagrangian": {"env_id": "solorl.tasks:Delivery-v0", "cost_limit": 25},
    "dqn_her": NEEDLE | {"env_kwargs": {"actions": "discrete"}},
    "sac_her": NEEDLE | {"env_kwargs": {"actions": "continuous"}},
}
TUNE = (
    "tune --algo ppo --env-ids CartPole-v1 --seeds 1 --search learning-rate=1e-4:1e-2:log --confirm-seeds 0 --out out"
)
TUNED = "-- --total-timesteps 128 --num-envs 2 --num-steps 16 --eval-episodes 1 --env-backend sync"


def actions_of(policy, shape, dtype):
    """For three steps of observations that come from no generator and no simulator."""
    waves = torch.arange(3 * 4 * torch.Size(shape).numel(), dtype=torch.float64).sin().view(3, 4, *shape)
    state, actions = None, []
    for obs in (waves * 127 + 128 if dtype == torch.uint8 else waves).to(dtype):
        action, state = policy.act(obs, state)
        actions.append(action.detach().flatten().tolist())
    return actions


def save_run(script, folder):
    settings = {"hidden_size": 8, "critic_hidden_size": 8, "lstm_size": 8, "buffer_size": 32, "frame_stack": 2}
    settings |= TASKS.get(folder.name, {})
    if script in OFFLINE_SCRIPTS:
        shutil.copytree(DATA, DATA.name)
        settings |= {"dataset": DATA.name, "total_updates": 256, "eval_interval": 256, "env_id": "Pendulum-v1"}
    with mock.patch.object(sys, "orig_argv", ["python"]):
        policy = train(script, **settings, run_dir="run").policy
    obs = formats.load(Path("run/model.pt"), "model")["fingerprint"]["obs"]
    Path("run/actions.json").write_text(json.dumps(actions_of(policy, obs.shape[1:], obs.dtype)) + "\n")
    played = evals.evaluate("run", eval_episodes=3)
    Path("run/returns.json").write_text(json.dumps({"returns": played.returns, "lengths": played.lengths}) + "\n")
    # The pixel scripts' checkpoints are large, and Rainbow's has every kind of part that the others have.
    is_whole = not sees_pixels(script) or folder.name == "rainbow_atari"
    folder.mkdir(parents=True)
    for name in ("model.pt", "actions.json", "returns.json", *["config.json", "checkpoint.pt"] * is_whole):
        shutil.copy(Path("run", name), folder)


def save_study(_, folder):
    assert solorl_command(*TUNE.split(), "--trials", 2, *TUNED.split()) == 0
    folder.mkdir(parents=True)
    shutil.copy("out/study.db", folder)


if __name__ == "__main__":
    for save, script, name in [*((save_run, s, name_of(s)) for s in ALL_SCRIPTS), (save_study, None, "study")]:
        if not (folder := FIXTURES / f"format-{formats.FORMAT_VERSION}" / name).exists():
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
                save(script, folder)
