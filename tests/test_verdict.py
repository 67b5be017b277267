"""What a run says of itself at its end."""

import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import probes
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import on_probe, same_weights, solorl_command, spaces_of, train

import evals
import solorl
from algos import ars, bc, dqn, ppo, ppo_continuous
from solorl import baselines, evaluator
from solorl.evaluation import Outcome
from solorl.events import RETURN
from solorl.verdict import KL, Q_VALUES, TAGS, Evidence, warnings_of

NOISE = np.random.default_rng(0).normal(size=200)
LEARNED = np.minimum(np.linspace(0, 200, 200), 100)


def episodes(mean, length=100, terminated=False, action=1.0, last_reward=1.0):
    return [Outcome(mean + x, length, terminated, False, last_reward, np.full(1, action), [], {}) for x in NOISE[:10]]


def lucky(mean):
    return [own._replace(total=mean + 100 * own.total) for own in episodes(0)]


def verdict(final=100, curve=LEARNED, args=None, metrics=(), **others):
    def rows(values):
        return np.stack([np.arange(1, len(values) + 1), np.zeros(len(values)), values], 1)

    logged = dict.fromkeys(TAGS, ()) | {RETURN: curve + NOISE * np.ptp(curve) / 100} | dict(metrics)
    played = {
        name: episodes(x) if np.isscalar(x) else x for name, x in ({"random": 0, "final": final} | others).items()
    }
    spaces = spaces_of(gym.make("Pendulum-v1"))
    return warnings_of(
        Evidence(args or ppo.Args(), spaces, played.pop("final"), {t: rows(x) for t, x in logged.items()}, played)
    )


@pytest.mark.parametrize(
    "evidence",
    [
        {},
        {"zero": 50},
        {"curve": np.linspace(0, 100, 200), "earlier": 99},  # only its exploration was still fading
        {"final": episodes(100, length=5000)},  # long episodes alone are no fault
        {"final": episodes(-5, 10, True), "random": episodes(-100, 100), "curve": LEARNED - 105},  # it reaches a goal
    ],
)
def test_healthy_run_has_no_warning(evidence):
    assert verdict(**evidence) == []


@pytest.mark.parametrize(
    ("evidence", "words"),
    [
        ({"final": lucky(1.5), "random": lucky(0)}, "not clearly better than random play"),
        ({"final": episodes(5)[:1], "random": episodes(0)[:1], "curve": 10 * NOISE}, "More --eval-episodes would tell"),
        ({"final": 0, "curve": NOISE, "args": ppo.Args(total_timesteps=900)}, "900 may be too little"),
        ({"curve": NOISE, "metrics": {KL: [1e-6] * 5}}, "hardly moved"),  # though its first weights were lucky
        ({"zero": 120}, "worse than the zero action"),
        ({"final": 0, "curve": 0 * LEARNED}, "not clearly better than random play"),
        ({"final": 0, "curve": 0 * LEARNED}, "never found a reward"),
        ({"curve": np.linspace(0, 100, 200), "earlier": 60}, "still rising"),
        ({"curve": np.linspace(0, 10, 200) ** 2}, "still rising"),
        ({"final": 20, "curve": np.r_[LEARNED[:150], [20] * 50]}, "collapsed"),
        ({"metrics": {KL: [0.5] * 5}}, "steps are too large"),
        ({"final": 0, "curve": NOISE, "metrics": {KL: [1e-6] * 5}}, "hardly moved"),
        ({"final": 0, "curve": NOISE, "args": dqn.Args(), "metrics": {Q_VALUES: [1e6]}}, "diverged"),
        ({"final": 10, "sampled": 100}, "--stochastic"),
        ({"final": 10, "args": ppo.Args(eval_env_id="other")}, "memorised"),
        (
            {"final": episodes(-5, 2, True, last_reward=-1), "random": episodes(-50, 20, True), "curve": LEARNED - 105},
            "escaping the costs",
        ),
        ({"final": episodes(100, action=0.02), "zero": 100}, "--action-bounds -0.02 0.02"),
        ({"final": episodes(0, length=1000), "curve": NOISE}, "--gamma 0.999"),
    ],
)
def test_cause_is_named(evidence, words):
    assert words in " ".join(verdict(**evidence))


def test_run_that_learns_says_so_beside_its_baselines(capsys, monkeypatch):
    monkeypatch.setattr(evaluator, "SECONDS_TO_START", 1e6)
    result = train(ppo, **on_probe(ppo, "Cue"), total_timesteps=4096, eval_episodes=40)
    stored = json.loads((result.run_dir / "eval.json").read_text())
    assert stored["warnings"] == [] and stored["baselines"]["random"] < stored["mean"] and stored["terminated"] == 1
    assert "It has learned: it beats random play." in capsys.readouterr().out


def test_baselines_play_the_same_episodes(monkeypatch):
    monkeypatch.setattr(evaluator, "SECONDS_TO_START", 1e6)
    result = train(ppo_continuous, eval_episodes=3)
    still = evals.evaluate(lambda obs: np.zeros(1), env_id="Pendulum-v1", max_episode_steps=20, eval_episodes=3)
    assert result.evaluation.baselines["zero"] == pytest.approx(still.mean) != result.evaluation.baselines["random"]


def test_baselines_stop_within_an_episode_when_their_share_of_the_time_is_up(monkeypatch):
    clock = type("Clock", (), {"monotonic": lambda: float(probes.STEPS["Tripwire"])})  # a second for each step
    for module in (baselines, evaluator):
        monkeypatch.setattr(module, "time", clock)
    probes.STEPS.clear()
    result = train(ppo, **on_probe(ppo, "Tripwire"), eval_episodes=100)
    before = 256 + sum(result.evaluation.lengths)
    assert 0 < probes.STEPS["Tripwire"] - before <= before / 20 + 1


def test_verdict_changes_nothing_that_is_learned(monkeypatch):
    judged = train(dqn).run_dir
    monkeypatch.setattr("solorl.loop.EARLIER", 2)
    assert same_weights(judged, train(dqn, eval_episodes=0).run_dir)


def test_report_marks_a_run_that_failed(monkeypatch):
    monkeypatch.setattr(evaluator, "SECONDS_TO_START", 1e6)
    train(ppo, **on_probe(ppo, "Clock", length=4), run_dir="runs/flat")
    assert solorl_command("report", "runs", "--out", "report") == 0
    assert "not clearly better than random play" in Path("report/report.md").read_text()


def test_action_bounds_narrow_training_evaluation_and_the_model():
    result = train(ppo_continuous, action_bounds=(-0.25, 5), env_backend="auto")
    assert evals.make_env(result.run_dir).action_space == gym.spaces.Box(-0.25, 2, (1,))
    actions, _ = evals.load(result.run_dir).predict(np.zeros((500, 3)), deterministic=False)
    assert (actions.min(), actions.max()) == (-0.25, 2)
    assert evals.evaluate(result.run_dir, eval_episodes=2).returns == result.evaluation.returns
    assert evals.make_env(train(ppo_continuous, init_from=str(result.run_dir)).run_dir).action_space.low == -0.25
    evals.evaluate(result.run_dir, eval_episodes=2, save_dataset="narrow-v0")
    assert bc.train(bc.Args(dataset="narrow-v0", total_updates=2, eval_episodes=1)).evaluation.lengths == [20]


@pytest.mark.parametrize(
    ("script", "bounds", "words"),
    [
        (ppo_continuous, (1, -1), "lower one first"),
        (ppo_continuous, (3, 4), "leaves nothing"),
        (ppo, (0, 1), "one Box"),
    ],
)
def test_bad_action_bounds_are_refused(script, bounds, words):
    with pytest.raises(solorl.UserError, match=words):
        train(script, action_bounds=bounds)


NUMBERS = st.sampled_from([0.0, -1.0, 1e-9, 3.0, 250.0, -1e12])
OUTCOMES = st.lists(
    st.builds(
        Outcome,
        NUMBERS,
        st.sampled_from([1, 20, 10**6]),
        st.booleans(),
        st.just(False),
        NUMBERS,
        NUMBERS.map(lambda x: np.full(1, abs(x))),
        st.just([]),
        st.just({}),
    ),
    min_size=1,
    max_size=12,
)


@settings(max_examples=300)
@given(
    args=st.sampled_from(
        [ppo.Args(gamma=0), ppo.Args(gamma=1, learning_rate=0), dqn.Args(total_timesteps=1), bc.Args(), ars.Args()]
    ),
    final=OUTCOMES,
    metrics=st.fixed_dictionaries(dict.fromkeys(TAGS, st.lists(NUMBERS, max_size=30))),
    others=st.dictionaries(st.sampled_from(["random", "zero", "sampled", "earlier"]), OUTCOMES),
)
def test_no_run_makes_the_verdict_fail(args, final, metrics, others):
    points = {tag: np.stack([np.arange(len(x)), np.zeros(len(x)), x], 1) for tag, x in metrics.items()}
    others = {name: played[: len(final)] for name, played in others.items()}
    said = " ".join(warnings_of(Evidence(args, spaces_of(gym.make("Pendulum-v1")), final, points, others)))
    assert not re.search(r"\b(nan|inf)\b", said)
