"""solorl check finds each fault, and no other."""

import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import probes
import pytest
from support import SCRIPTS, name_of, python, solorl_command, spaces_of, words_of

import solorl
from solorl.envs.make import EnvConfig
from solorl.errors import CALLER
from solorl.script import scripts_that_fit
from solorl.tools import advice, hidden_state, planning
from solorl.tools.hidden_state import TELLING, gain_from_history


class Faulty(gym.Env):
    observation_space = gym.spaces.Dict(x=gym.spaces.Box(-1, 1, (2,)), cell=gym.spaces.Discrete(3))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault, self.array, self.wear = fault, np.zeros(2, np.float32), 0.0

    def show(self):
        draws = {"unseeded": int.from_bytes(os.urandom(2)) / 2**16, "global": np.random.rand(), "wear": self.wear}
        self.array[0] = draws.get(self.fault, self.np_random.random())
        self.array[1] = {"outside": 1.5, "nan": np.nan}.get(self.fault, 0) if self.time == 3 else 0
        forms = {"float64": self.array.astype(float), "list": self.array.tolist(), "short": self.array[:1]}
        x = self.array if self.fault == "reused" else forms.get(self.fault, self.array.copy())
        return {"x": x, "cell": 3 if self.fault == "cell" else 0}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=int.from_bytes(os.urandom(4)) if self.fault == "reseeds" and seed is None else seed)
        self.time, self.wear = 0, self.wear + 0.01
        return self.show(), {}

    def step(self, action):
        self.time += 1
        reward = {"zero": 0.0, "nan_reward": np.nan}.get(self.fault, 1.0)
        terminated = {"limit_as_ending": self.time == 5, "no_limit": self.np_random.random() < 0.2}.get(self.fault)
        truncated = self.time == 5 and self.fault not in ("limit_as_ending", "no_limit", "endless")
        return self.show(), reward, bool(terminated), truncated, {}


@pytest.fixture
def run_check(monkeypatch, capsys):
    def run(env_id, **kwargs):
        status = solorl_command("check", "--env-id", env_id, "--env-kwargs", json.dumps(kwargs))
        out = capsys.readouterr().out.replace("\n  ", " ")
        return (
            status,
            [line for line in out.splitlines() if line.startswith(("Problem", "Warning", "Note", "Harmless"))],
            out,
        )

    monkeypatch.setattr(advice, "_speed", lambda name, *_: {"sync": 1e4, "async": 1.1e4}.get(name, 50))
    monkeypatch.setattr(planning, "_training_speed", lambda *_: 5000)
    return run


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fault", "level", "message"),
    [
        ("outside", "Note", "['x'] has 1.5 in entry 1 at step 3 of episode 0, outside the declared -1 to 1"),
        ("cell", "Problem", "['cell'] is 3 at step 0 of episode 0, which is outside Discrete(3)"),
        ("float64", "Harmless", "is float64, where float32 is declared"),
        ("list", "Harmless", "is a list"),
        ("short", "Problem", "Correct its observation_space"),
        ("nan", "Problem", "has nan in entry 1 at step 3"),
        ("nan_reward", "Problem", "A reward is NaN"),
        ("reused", "Warning", "the same array at each step"),
        ("unseeded", "Problem", "do not reproduce an episode"),
        ("global", "Warning", "draws from a global generator"),
        ("wear", "Warning", "outlasts reset()"),
        ("reseeds", "Warning", "only the first episode"),
        ("endless", "Problem", "still going after 20,000 steps"),
        ("no_limit", "Warning", "No time limit"),
        ("limit_as_ending", "Warning", "set `terminated` at step 5"),
        ("zero", "Warning", "Every reward was 0"),
    ],
)
def test_finds(fault, level, message, run_check):
    status, (finding, *others), _ = run_check("test_check:Faulty", fault=fault)
    assert finding.startswith(level) and message in finding and status == (level == "Problem")
    assert not others or fault == "cell"


@pytest.mark.parametrize("habit", ["no_seed", "no_info", "done"])
def test_finds_the_old_api(habit, run_check):
    status, (finding,), _ = run_check("probes:Old-v0", habit=habit)
    assert status == 1 and "does not follow gymnasium's API" in finding


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("env_id", "scripts"),
    [
        ("test_check:Faulty", "ppo.py, as it is the first choice for discrete actions:"),
        ("Taxi-v4", "ppo.py, as it is the first choice for discrete actions with masks"),
        ("Pendulum-v1", "flash_sac.py"),
        ("mpe2.simple_speaker_listener_v4", "mappo.py"),
        ("Breakout-v5", "ppo_atari.py"),
    ],
)
def test_sound_environment_has_no_findings(env_id, scripts, run_check):
    status, findings, out = run_check(env_id)
    assert (status, findings) == (0, []) and f"Start with {scripts}" in out and "--env-backend" not in out


@pytest.mark.parametrize(("actions", "first"), [("continuous", "flash_sac"), ("half_open", "ppo_continuous")])
def test_advice_leaves_out_scripts_that_would_refuse_open_actions(actions, first):
    spaces = spaces_of(probes.Probe(actions))
    fitting = scripts_that_fit("Args", spaces, has_masks=False)
    refusing = {name_of(script) for script in SCRIPTS if "require_bounds=True" in Path(script.__file__).read_text()}
    refusing -= {name_of(script) for script in SCRIPTS if script.SCRIPT.goals}
    assert fitting[0] == first and refusing & set(fitting) == (refusing if actions == "continuous" else set())


def test_team_findings_name_the_agent(run_check):
    assert run_check("team_probes")[1][0].startswith("Harmless: early's observation is a list")


def test_passes_on_what_the_librarys_checker_adds(run_check, monkeypatch):
    step = Faulty.step
    monkeypatch.setattr(Faulty, "step", lambda env, action: (*(result := step(env, action))[:2], 0, *result[3:]))
    assert "gymnasium's checker says: Expects `terminated` signal to be a boolean" in run_check("test_check:Faulty")[2]


def test_mistake_in_the_flags_is_no_finding(run_check):
    assert run_check("Cartpole-v1")[:2] == (2, [])


@pytest.mark.thorough
def test_it_times_each_backend_and_its_command_trains():
    words = ["--env-id", "CartPole-v1", "--env-kwargs", '{"sutton_barto_reward": true}', "--max-episode-steps", 30]
    lines = python("-m", "solorl", "check", *words).stdout.splitlines()
    speeds = {line.split()[0]: line.split()[1] for line in lines if line.startswith("  ")}
    assert speeds["envpool"] == speeds["native"] == "-" and all(speeds[name][0].isdigit() for name in ("sync", "async"))
    (command,) = [line for line in lines if "algos.ppo" in line]
    trained = python(*words_of(command)[1:], "--total-timesteps", 64)
    assert "Mean return on CartPole-v1" in trained.stdout and "sutton_barto_reward" in command


@pytest.mark.parametrize(
    ("env_id", "speed", "flags", "said"),
    [
        (
            "CartPole-v1",
            46,
            "--total-timesteps 2e4",
            ["dqn.py, as the simulator takes only 46", "about 7 minutes, 100%"],
        ),
        ("Pendulum-v1", 46, "", ["flash_sac.py", "--total-timesteps 200000 --train-frequency 1"]),
        ("CartPole-v1", 1e5, "--total-timesteps 2e4", ["dqn.py, as a budget of 20,000", "about 4 seconds, 5% of it"]),
        ("CartPole-v1", 1e3, "--max-seconds 30", ["dqn.py, as a budget of 30,000", "--max-seconds 30 may end it"]),
        ("Pendulum-v1", 1e5, "--total-timesteps 1e8", ["ppo_continuous.py, as steps are many", "about 6 hours"]),
        ("CartPole-v1", 46, "--clip-coef 0.1", ["at least 72 minutes"]),
    ],
)
def test_advice_follows_speed_and_budget(env_id, speed, flags, said, monkeypatch, capsys):
    monkeypatch.setattr(advice, "_speed", lambda name, *_: speed if name == "sync" else 1)
    monkeypatch.setattr(advice, "gain_from_history", lambda *_: ("", 0))
    monkeypatch.setattr(planning, "_training_speed", lambda *_: 5000)
    assert solorl_command("check", "--env-id", env_id, "--episodes", 1, *flags.split()) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert all(words in out for words in said), out


def without_speeds():
    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[::2], space)


@pytest.mark.parametrize(
    ("env_id", "is_hidden"),
    [("test_check:without_speeds", True), ("CartPole-v1", False), ("Acrobot-v1", False), ("FrozenLake-v1", False)],
)
def test_history_tells_more_only_where_state_is_hidden(env_id, is_hidden, monkeypatch):
    monkeypatch.setattr(hidden_state, "MOST_SECONDS", np.inf)
    assert (gain_from_history(EnvConfig(env_id), 1)[1] > TELLING) == is_hidden


@pytest.mark.thorough
def test_check_from_python_recommends_memory_and_its_code_trains(monkeypatch, capsys):
    monkeypatch.setattr(CALLER, "is_a_command", False)
    monkeypatch.setattr(hidden_state, "MOST_SECONDS", np.inf)
    env = without_speeds()
    assert solorl.check(env, total_timesteps=256).problems == []
    out = capsys.readouterr().out
    assert "Start with ppo_lstm.py, as it has memory" in out and not list(Path().iterdir())
    scope = {"env": env}
    exec("\n".join(line.strip() for line in out.splitlines() if line.startswith(("  from", "  result"))), scope)
    assert scope["result"].evaluation.algorithm == "ppo_lstm"
