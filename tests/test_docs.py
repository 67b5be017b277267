"""The manual's examples, taken from its pages."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest
from support import ALL_SCRIPTS, ROOT, every_script, name_of, python, train
from test_flags import parsed

import evals
import solorl
from algos import bc, ppo
from solorl.integrations.envpool_tasks import TWINS


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def block(name, language, index=0):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)[index]


@pytest.mark.thorough
def test_maze_is_checked_solved_and_reloaded():
    Path("maze.py").write_text(block("your-own-environment.md", "python"))
    lines = block("your-own-environment.md", "bash").replace("solorl check", "python -m solorl check").splitlines()
    checked, trained, reloaded = (python(*shlex.split(line)[1:]).stdout for line in lines)
    assert "Nothing found" in checked and "Warning" not in checked and "with action masks" in checked
    for output in (trained, reloaded):
        assert "10 episodes: -6.00" in output and "is_success at the last step over 10 of 10 episodes: 1\n" in output


@pytest.mark.thorough
def test_tutorial():
    _, copy, *commands = re.findall(r"```bash\n(.*?)\n```", page("tutorial.md"), re.DOTALL)
    old, new = (line[1:] for line in block("tutorial.md", "diff").splitlines())
    _, original, name = copy.split()
    assert (ROOT / original).read_text().count(old) == 1
    Path(name).write_text((ROOT / original).read_text().replace(old, new))
    for line in commands:
        line = line.replace(" Acrobot-v1 --seeds 1 2 3 4 5", " --seeds 1").replace("5e4", "2e4")
        python(*shlex.split(re.sub("^solorl", "python -m solorl", line))[1:])
    assert re.search(r"\| (my_)?ppo \| (my_)?ppo \| 1 \|", Path("runs/huber/report/report.md").read_text())

    Path("torch.py").write_text("raise SystemExit('imported torch')")
    # An untrained policy gets about 9.
    assert float(python("-c", block("tutorial.md", "python")).stdout.split()[-1]) > 100


def test_reloading_from_python():
    train(ppo, run_dir="runs/first")
    exec(block("python.md", "python", 2), names := {})
    assert names["reward"] == 1 and names["env"].unwrapped.state.tolist() == pytest.approx(names["obs"].tolist())


def test_public_names_and_envpool_tasks_are_listed():
    reference = page("reference.md") + page("script-reference.md")
    assert [name for name in solorl.__all__ + evals.__all__ if not re.search(rf"`(evals\.)?{name}`", reference)] == []
    assert all(
        re.match("(?:dm_control/|MiniGrid-)?([A-Z]?[a-z_]+)", twin)[1] in page("simulators.md") for twin in TWINS
    )


@pytest.mark.thorough
def test_maze_from_python():
    Path("maze.py").write_text(block("your-own-environment.md", "python"))
    assert python("-c", block("python.md", "python", 1)).stdout.endswith("\n-6.0\n")


def test_config_file():
    Path("a.toml").write_text(block("getting-started.md", "toml"))
    assert parsed(ppo.Args, "--config", "a.toml") == ppo.Args(
        env_id="FrozenLake-v1", total_timesteps=100_000, env_kwargs={"is_slippery": False}
    )


HEADER = "episode,level,flow,valve,reward,failed"
TABLES = {
    "plain": [HEADER, "7,1,2,25,0.5,0", "7,3,4,100,-1,1", "7,5,6,,,", "8,0,1,50,2,0", "8,2,3,,,"],
    "closing_row": [HEADER, "7,1,2,25,0.5,0", "7,3,4,100,-1,0.0", "7,5,6,,,1.0", "8,0,1,50,2,0", "8,2,3,,,0", "", ""],
    "spreadsheet": [
        *('"episode","level","flow","valve","reward","failed"', '"Tank A, Mon","1","2","25","0.5",FALSE'),
        *("B,0,1,50,2,FALSE", '"Tank A, Mon",3,4,100,-1,TRUE', '"Tank A, Mon",5,6', "B,2,3,,,", ",,,,,"),
    ],
}


def test_table_with_other_separators_is_named():
    Path("log.csv").write_text("\n".join(TABLES["plain"]).replace(",", ";"))
    with pytest.raises(AssertionError, match="separated by commas"):
        exec(block("offline.md", "python"), {})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", TABLES)
def test_table_becomes_a_dataset(name):
    Path("log.csv").write_bytes("\r\n".join(TABLES[name]).encode("utf-8-sig"))
    exec(block("offline.md", "python"), {})
    with solorl.OfflineRun(bc.Args(dataset="mine/tank-v0"), script=bc.SCRIPT) as run:
        (batch,) = run.dataset.batches()
    assert batch.next_obs.tolist() == [[3, 4], [5, 6], [2, 3]] and batch.action.tolist() == [[-0.5], [1], [0]]
    assert batch.terminated.tolist() == [False, True, False] and batch.truncated.tolist() == [False, False, True]


def test_generated_parts_are_up_to_date():
    generate = runpy.run_path(str(ROOT / "docs/generate.py"))
    pages = {path: path.read_text("utf-8") for path in (ROOT / "docs").rglob("*.md")}
    stale = [path.name for path, text in pages.items() if generate["regenerated"](path) != text]
    assert not stale, "Run python docs/generate.py"


@every_script
def test_scripts_page_has_its_command_and_explains_its_metrics(script):
    pages = [path.read_text("utf-8") for path in (ROOT / "docs/algorithms").glob("*.md")]
    (own,) = (text for text in pages if re.search(rf"generated: scripts.* {name_of(script)} ", text))
    assert f"python algos/{name_of(script)}.py " in own
    explained = own + "".join(page(f"algorithms/{name}") for name in re.findall(r"\((\w+\.md)#metrics", own))
    assert {name for name in re.findall(r'"(losses/\w+)"', inspect.getsource(script)) if name not in explained} == set()


def test_flags_that_the_advice_names_exist():
    known = {f"--{name.replace('_', '-')}" for script in ALL_SCRIPTS for name in script.Args.__dataclass_fields__}
    texts = [page("troubleshooting.md"), *(p.read_text("utf-8") for p in (ROOT / "docs/algorithms").glob("*.md"))]
    named = {flag.replace("--no-", "--") for text in texts for flag in re.findall(r"`(--[a-z0-9-]+)", text)}
    assert named - known == {"--stochastic"}  # of evaluation


@pytest.mark.thorough
def test_python_page():
    Path("example.py").write_text(block("python.md", "python"))
    out = python("example.py").stdout
    assert float(out.split()[-1]) > 100 and len(list(Path("runs").iterdir())) == 1 and "No time limit" not in out


def test_settings_for_each_task():
    Path("a.toml").write_text(block("experiments.md", "toml"))
    budgets = [
        parsed(ppo.Args, "--config", "a.toml", *words).total_timesteps for words in ([], ["--env-id", "Acrobot-v1"])
    ]
    assert budgets == [100_000, 500_000]
