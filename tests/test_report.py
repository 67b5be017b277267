"""solorl report: what it reads, how it groups, and its statistics against plain versions."""

import csv
import itertools
import json
import os
import re
import shutil
from contextlib import closing
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from support import charts, on_probe, solorl_command, train
from torch.utils.tensorboard import SummaryWriter

import solorl
from algos import ppo
from solorl import formats
from solorl.events import EVALUATION, RETURN, read_events
from solorl.logger import EventWriter
from solorl.tools import estimates, figures
from solorl.tools.records import load_records

NUMBERS = itertools.count()
needs_symlinks = pytest.mark.skipif(os.name == "nt", reason="Windows lets only administrators make links")


def fake_run(score, seed, env_id="A-v0", algorithm="ppo", sha256="a" * 64, steps=100, trained=None, every=100, **flags):
    """Its training return rises to half of its evaluation's, or of `trained`."""
    (folder := Path(f"runs/{next(NUMBERS)}")).mkdir(parents=True)
    args = {"env_id": env_id, "seed": seed, "total_timesteps": 100, "eval_episodes": 1, "gamma": 0.9} | flags
    config = {"algorithm": algorithm, "family": "", "run_id": "", "args": args, "resumes": []}
    config |= {"script_sha256": sha256, "modules_sha256": {}}
    formats.save(folder / "config.json", "config", config)
    with closing(EventWriter(folder, 0)) as writer:
        for step in range(1, steps + 1):
            evaluation = {EVALUATION: score * step / 100} if step % every == 0 else {}
            writer.add(step, {RETURN: (score if trained is None else trained) * min(step, 50) / 100} | evaluation)
    if steps >= args["total_timesteps"]:
        (folder / "eval.json").write_text(json.dumps({"mean": score}))
    return folder


def report(*words):
    return solorl_command("report", "runs", "--out", "out", *words)


def table(name):
    with Path(f"out/{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(figures, "_as_files", lambda *_: {"png": b"", "svg": b""})


def test_reader_agrees_with_tensorboards_on_a_run_that_crashed_and_resumed(tripwire):
    tripwire(150, "nan_obs")
    with pytest.raises(solorl.NonFiniteError):
        train(ppo, **on_probe(ppo, "Tripwire"), run_dir="run", checkpoint_seconds=0)
    ppo.train(ppo.Args(resume="run"))
    events = read_events(Path("run"), [RETURN, "losses/entropy"])
    for tag, points in events.points.items():
        assert [(step, value) for step, _, value in points.tolist()] == charts("run")[tag]
    assert events.last_step == 256


def test_time_leaves_out_the_gap_and_the_lost_work_and_a_torn_record_is_dropped(monkeypatch):
    for first_step, times in ((0, [1000, 1001, 1002, 1009]), (2, [5000, 5001, 5002, 5003])):
        monkeypatch.setattr("solorl.logger.time", type("Clock", (), {"time": iter(times).__next__, "monotonic": float}))
        with closing(EventWriter(Path(), first_step)) as writer:
            for step in range(3):
                writer.add(first_step + 1 + step, {RETURN: 7})
    (last := max(Path().iterdir())).write_bytes(last.read_bytes()[:-3])
    assert read_events(Path(), [RETURN]).points[RETURN].tolist() == [[n, n, 7] for n in (1, 2, 3, 4)]


def test_runs_are_grouped_by_what_differs():
    for env_id, budget in (("A-v0", 100), ("B-v0", 50)):
        shared = {"env_id": env_id, "total_timesteps": budget, "steps": budget}
        fake_run(1, 1, **shared, device="cpu")
        fake_run(1, 2, **shared, device="cuda")
        fake_run(1, 1, **shared, gamma=0.5)
        fake_run(1, 1, **shared, sha256="b" * 64)
        fake_run(1, 1, **shared, algorithm="dqn", gamma=0.1)
    repeat, notes = fake_run(1, 2, steps=10), []
    found = [(r.variant, r.seed) for r in load_records([Path("runs")] * 2, None, notes) if r.env_id == "A-v0"]
    names = ["dqn", "ppo [aaaaaaa] gamma=0.5", *["ppo [aaaaaaa] gamma=0.9"] * 2, "ppo [bbbbbbb] gamma=0.9"]
    assert found == list(zip(names, [1, 1, 1, 2, 1], strict=True))
    assert "differs by environment in: total_timesteps" in notes[0] and f"{repeat} is left out" in notes[-1]


def test_scores_aggregates_and_verdicts(no_figures):
    for seed in range(5):
        for env_id, scale in (("A-v0", 1), ("B-v0", 100)):
            fake_run(scale * seed, seed, env_id, "low")
            fake_run(scale * (seed + 4), seed, env_id, "high")
    unfinished = fake_run(999, 5, steps=30, algorithm="low")
    assert report("--score", "eval") == 0
    assert [(row["Seeds"], float(row["Mean"])) for row in table("scores")] == [("5", x) for x in (6, 2, 600, 200)]
    assert float(table("scores")[0]["95% high"]) == pytest.approx(6 + 2.776 * 0.5**0.5, abs=1e-3)
    assert [float(row["Interquartile mean"]) for row in table("iqm")] == [6 / 8, 2 / 8]
    (pair,) = table("improvement")
    assert (pair["X"], float(pair["P(X > Y)"]), pair["Verdict"]) == ("high", pytest.approx(24.5 / 25), "X is better")
    assert [float(row["Mean"]) for row in table("curves") if row["Axis"] == "steps"][-1] == 200
    text = Path("out/report.md").read_text()
    assert (
        "A-v0: 0 to 8; B-v0: 0 to 800" in text and f"{unfinished.name} is unfinished" in text and "too few" not in text
    )

    assert report("--score", "train", "--score-ranges", "A-v0", -1, 9, "B-v0", -100, 900) == 0
    assert [float(row["Interquartile mean"]) for row in table("iqm")] == pytest.approx([0.4, 0.2])


@pytest.mark.parametrize(
    ("every", "words", "ahead"), [(100, (), "ppo"), (10, (), "dqn"), (100, ("--score", "eval"), "dqn")]
)
def test_curves_and_tables_go_by_one_measure_and_the_other_is_named(every, words, ahead, no_figures, capsys):
    fake_run(10, 1, algorithm="dqn", trained=2, every=every)
    fake_run(5, 1, algorithm="ppo", trained=8, every=every)
    assert report(*words) == 0
    ends = {row["Variant"]: float(row["Mean"]) for row in table("curves") if row["Axis"] == "steps"}
    assert ends == {row["Variant"]: float(row["Mean"]) for row in table("scores")} and max(ends, key=ends.get) == ahead
    assert re.search(f"measures disagree.* where {ahead} is ahead", capsys.readouterr().err)


def test_task_on_which_all_runs_tie_is_not_pooled(no_figures):
    for seed, (name, score) in itertools.product(range(5), {"high": 2, "low": 1}.items()):
        fake_run(score, seed, "A-v0", name)
        fake_run(-200, seed, "B-v0", name)
    assert report() == 0 and "All runs tie on B-v0" in Path("out/report.md").read_text()
    assert [float(row["Interquartile mean"]) for row in table("iqm")] == [1, 0]
    assert [(row["Environments"], row["P(X > Y)"]) for row in table("improvement")] == [("1", "1.0")]


def test_few_seeds_and_unequal_budgets_are_pointed_out(no_figures):
    fake_run(1, 1)
    fake_run(2, 1, algorithm="dqn", gamma=0.5, total_timesteps=200, steps=200)
    assert report() == 0 and table("improvement")[0]["Verdict"] == "too few seeds"
    text = Path("out/report.html").read_text()
    assert "too few seeds to conclude" in text and "from 100 to 200 steps" in text
    assert "dqn and ppo also differ in: gamma, total_timesteps" in text


@pytest.mark.parametrize("name", ["dataset", "opponent"])
def test_runs_on_other_data_or_against_another_opponent_are_pointed_out(name, no_figures):
    fake_run(1, 1, **{name: "weak"})
    fake_run(2, 1, algorithm="dqn", **{name: "strong"})
    assert report() == 0 and f"runs differ in {name}" in Path("out/report.html").read_text()


def test_only_unfinished_runs_get_curves_and_nothing_stale(no_figures):
    finished = fake_run(1, 1)
    assert report() == 0
    (finished / "eval.json").unlink()
    fake_run(1, 2, steps=1)
    fake_run(1, 3, steps=0)
    assert report() == 0 and table("curves") and not list(Path("out").glob("[si][cq]*"))


def test_interval_matches_a_plain_stratified_bootstrap():
    generator = np.random.default_rng(0)
    ours = [generator.normal(mean, size=size) for mean, size in ((1, 6), (51, 10))]

    def iqm(scores):
        return np.sort(np.concatenate(scores))[4:-4].mean()

    def redrawn(scores):
        return [generator.choice(seeds, len(seeds)) for seeds in scores]

    interval = np.percentile([iqm(redrawn(ours)) for _ in range(4000)], [2.5, 97.5])
    assert estimates.interquartile_mean(ours) == pytest.approx([iqm(ours), *interval], abs=0.06)


@pytest.mark.parametrize(("seeds", "gains"), [(3, [2]), (5, [0]), (5, [2.5]), (10, [1]), (5, [0, 3])])
def test_interval_of_improvement_holds_the_truth_95_times_in_100(seeds, gains):
    generator, truth = np.random.default_rng(0), stats.norm.cdf(np.divide(gains, 2**0.5)).mean()
    samples = generator.normal(size=(400, 2, len(gains), seeds))
    found = [estimates.probability_of_improvement(ours + np.c_[gains], theirs) for ours, theirs in samples]
    assert np.mean([low <= truth <= high for _, low, high in found]) > 0.93
    assert np.mean([value for value, *_ in found]) == pytest.approx(truth, abs=0.03)
    assert all(0.1 < high - low < 0.85 for _, low, high in found)


def test_any_figure_can_be_compared_and_lower_can_be_better(no_figures, capsys):
    for seed, (name, cost) in itertools.product(range(5), {"cheap": 1, "dear": 10}.items()):
        with closing(EventWriter(fake_run(cost, seed, algorithm=name), 100)) as writer:
            for step in range(101, 201):
                writer.add(step, {"info/cost": cost + seed + (step < 180), "eval/info/is_success": cost * step})
    assert report("--metric", "info/cost", "--minimize") == 0
    assert [[float(row[key]) for key in ("Mean", "Worst", "Best")] for row in table("scores")] == [
        [3, 5, 1],
        [12, 14, 10],
    ]
    assert [float(row["Interquartile mean"]) for row in table("iqm")] == pytest.approx([11 / 13, 2 / 13])
    (pair,) = table("improvement")
    assert (pair["X"], pair["P(X > Y)"], pair["Verdict"]) == ("cheap", "1.0", "X is better") and float(
        pair["95% low"]
    ) < 0.7
    assert report("--metric", "eval/info/is_success") == 0 and table("improvement")[0]["X"] == "dear"
    assert [float(row["Mean"]) for row in table("scores")] == [200, 2000]
    assert report("--metric", "info/cots") == 2 and "Did you mean info/cost? It has: charts/" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first_step", "first_return", "steps"),
    [(0, 0, [100] * 12), (0, 100, [100] * 12), (100, 0, [1200])],
    ids=["seeds", "returns_go_on", "steps_go_on"],
)
def test_sb3_folders_are_one_run_only_if_their_steps_go_on(first_step, first_return, steps):
    for n in range(12):
        (folder := Path(f"runs/PPO_{n + 1}")).mkdir(parents=True)
        with closing(EventWriter(folder, 0)) as writer:
            for step in range(10, 101, 10):
                writer.add(n * first_step + step, {"rollout/ep_rew_mean": min(n * first_return + step, 300) + n % 3})
    records = load_records([Path("runs")], "A-v0", notes := [])
    assert [record.steps for record in records] == steps and all(record.is_finished for record in records)
    assert "each folder whose steps start from 0 is a run" in notes[0]


@pytest.mark.parametrize("tag", ["info/is_success", "eval/info/is_success"])
def test_figure_that_stops_early_does_not_score_a_run(tag, no_figures, capsys):
    for seed, last in enumerate([200, 200, 150]):
        with closing(EventWriter(fake_run(1, seed), 100)) as writer:
            for step in (150, 200):
                writer.add(step, {RETURN: 0, "eval/episodic_return": 0, tag: seed if step <= last else np.nan})
    assert report("--metric", tag) == 0 and float(table("scores")[0]["Mean"]) == 0.5
    said = capsys.readouterr().err
    assert "1 of 3 runs are left out" in said and "no finite value after step 150 of 200" in said


def test_empty_evaluation_is_named():
    (fake_run(1, 1) / "eval.json").write_text("")
    fake_run(1, 2)
    assert len(load_records([Path("runs")], None, notes := [])) == 1 and "eval.json is damaged" in notes[0]


@pytest.mark.parametrize("mirror", [shutil.copy, pytest.param(os.symlink, marks=needs_symlinks)], ids=["copy", "link"])
def test_cleanrl_run_that_wandb_mirrors_counts_once(mirror):
    with SummaryWriter(folder := Path("runs/A-v0__ppo__1__17000")) as writer:
        writer.add_scalar(RETURN, 5, 1)
    (events,) = folder.iterdir()
    (files := Path("wandb/run-20260101_000000-abc/files", folder)).mkdir(parents=True)
    mirror(events.absolute(), files / events.name)
    (record,) = load_records([Path()], None, notes := [])
    assert record.folder == folder and not notes


def test_other_programs_runs_go_on_the_same_plot(no_figures):
    from stable_baselines3 import A2C

    fake_run(10, 1, "CartPole-v1")
    for seed in (1, 2):
        A2C("MlpPolicy", "CartPole-v1", tensorboard_log="runs/tb", seed=seed, device="cpu").learn(100, log_interval=5)
    for seed, gamma, steps in ((1, 0.9, 100), (2, 0.9, 100), (1, 0.5, 20)):
        flags = {"exp_name": "ppo", "seed": seed, "env_id": "CartPole-v1", "gamma": gamma, "total_timesteps": 100}
        with SummaryWriter(f"runs/CartPole-v1__ppo__{seed}__17000{steps}") as writer:
            writer.add_text(
                "hyperparameters", "|param|value|\n|-|-|\n" + "\n".join(f"|{k}|{v}|" for k, v in flags.items())
            )
            for step in range(1, steps + 1):
                writer.add_scalar(RETURN, 20 * seed, step)
    assert report() == 0
    scores = {row["Variant"]: (row["Seeds"], float(row["Mean"])) for row in table("scores")}
    theirs = np.mean([charts(f"runs/tb/A2C_{n}")["rollout/ep_rew_mean"][-1][1] for n in (1, 2)])
    assert scores == {"CleanRL ppo gamma=0.9": ("2", 30), "SB3 A2C": ("2", theirs), "ppo": ("1", 5)}
    assert len({row["Variant"] for row in table("curves")}) == 4 and report("--score", "eval") == 2


def test_names_stay_text_and_the_page_stands_alone():
    name = '=1+1|<script src="//x">$\\frac$</script>'
    for seed in (1, 2):
        fake_run(seed, seed, env_id="@" + name, algorithm=name)
        fake_run(-seed, seed, env_id="@" + name, algorithm="_plain")
    assert report() == 0
    assert {(row["Environment"], row["Variant"]) for row in table("scores")} == {
        ("'@" + name, v) for v in ("'" + name, "_plain")
    }
    assert table("scores")[1]["Mean"] == "-0.75"
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed(Path("out/report.html").read_text(encoding="utf-8"))
    sources = [value for _, attributes in tags for key, value in attributes if key in ("src", "href")]
    assert name in texts and len(sources) == 4 and all(source.startswith("data:image/svg") for source in sources)
    assert "<script" not in Path("out/report.md").read_text().replace("\\<", "")
    for figure in ("curves-steps", "curves-seconds", "iqm", "improvement"):
        assert Path(f"out/{figure}.png").read_bytes().startswith(b"\x89PNG")
        assert "<script" not in Path(f"out/{figure}.svg").read_text()


def test_mistakes_lose_nothing(capsys, no_figures):
    assert report() == 2 and "There is no folder runs" in capsys.readouterr().err
    Path("runs").mkdir()
    assert report() == 2 and "Found no run" in capsys.readouterr().err and not Path("out").exists()
    fake_run(1, 1)
    Path("out").mkdir()
    Path("out/report.md").write_text("mine")
    assert report() == 2 and Path("out/report.md").read_text() == "mine"


def test_paper_gets_its_labels_order_size_and_tables():
    for seed, env_id, (algorithm, score) in itertools.product(
        (1, 2), ("A-v0", "B-v0"), {"dqn": 10, "ppo": 2000}.items()
    ):
        fake_run(score + seed, seed, env_id, algorithm)
    label = r"[Ours] 50% & $x_1$ \input{a}"
    flags = ["--labels", "ppo", label, "--titles", "B-v0", "Maze #2", "--order", "ppo", "Maze #2", "--size", 5, 2]
    assert report(*flags, "--score-ranges", "A-v0", 0, 1, "B-v0", 0, 1) == 0
    assert [(row["Environment"], row["Variant"]) for row in table("scores")] == [
        *itertools.product(("Maze #2", "A-v0"), (label, "dqn"))
    ]
    lines = Path("out/scores.tex").read_text().splitlines()
    assert lines[2] == r" & {[}Ours] 50\% \& \$x\_1\$ \textbackslash{}input\{a\} & dqn \\"
    assert lines[4] == r"Maze \#2 & $1{,}001 \pm 3$ & $5.75 \pm 3.18$ \\"
    pdf = Path("out/curves-steps.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 360 144 ]" in pdf and b"/Type3" not in pdf


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--labels pp x", "Did you mean ppo?"),
        ("--labels ppo dqn", "same name"),
        ("--order C", "no 'C'"),
        ("--size 0 1", "inches"),
    ],
)
def test_mistaken_names_and_sizes_are_refused(flags, words, capsys):
    fake_run(1, 1), fake_run(1, 1, algorithm="dqn")
    assert report(*flags.split()) == 2 and words in capsys.readouterr().err


def test_latex_shows_greek_and_unequal_seeds(no_figures):
    fake_run(10, 1), fake_run(20, 2), fake_run(40, 1, algorithm="dqn")
    assert report("--labels", "ppo", "\N{GREEK SMALL LETTER LAMDA} ≥ 1") == 0
    _, _, head, _, row, *_ = Path("out/scores.tex").read_text().splitlines()
    assert head == r"(Seeds) & dqn & $\lambda$ $\geq$ 1 \\" and row.endswith(
        r"$20.0 \; (1)$ & $7.5 \pm 31.8 \; (2)$ \\"
    )


def test_smoothing_evens_out_noise_and_moves_no_trend():
    x = np.arange(1.0, 42)
    _, (line, *_) = estimates.mean_at_points([(x, 3 * x)], smoothing=0.5)
    _, (zigzag, *_) = estimates.mean_at_points([(x, x % 2)], smoothing=0.1)
    assert line == pytest.approx(3 * x) and zigzag[2:6] == pytest.approx([0.6, 0.4, 0.6, 0.4])
