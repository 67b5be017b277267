"""--upload-model and hf://, against a stand-in for the Hub."""

import io
import json
import re
import shutil
import threading
import zipfile
from pathlib import Path
from unittest import mock

import gymnasium as gym
import pytest
import torch
from data_probes import folder_of, record
from hub_stand_in import Hub
from support import (
    UNDER_WINE,
    edited,
    flags,
    load,
    needs_wandb,
    on_probe,
    python,
    same_weights,
    script_command,
    train,
    words_of,
)

import evals
import solorl
from algos import bc, dqn, mappo, ppo
from solorl.privacy import without_folders


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        settings = {"ENDPOINT": server.address, "HOME": tmp_path / "hf", "TOKEN": "made-up"}
        for name, value in (settings | {"HUB_DISABLE_TELEMETRY": 1, "HUB_DISABLE_XET": 1}).items():
            monkeypatch.setenv(f"HF_{name}", str(value))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        from huggingface_hub import constants  # it reads those once, so an earlier test's may still stand

        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "hf/token"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def only(hub):
    ((repo_id, files),) = hub.repos.items()
    return f"hf://{repo_id}", files


def test_published_model_works_wherever_a_path_does(hub):
    result = train(ppo, upload_model=True, hf_entity="lab", capture_video=not UNDER_WINE)
    address, files = only(hub)
    assert (
        address.startswith("hf://lab/CartPole-v1-ppo-seed1-") and str(result.evaluation) in files["README.md"].decode()
    )
    assert set(files) == {"README.md", "model.pt", "script.py", "eval.json", *["replay.mp4"] * (not UNDER_WINE)}
    assert (
        evals.evaluate(address, eval_episodes=2) == evals.evaluate(Path(address), eval_episodes=2) == result.evaluation
    )
    started = train(ppo, init_from=address, learning_rate=0).policy
    assert started.actor[0].weight.equal(result.policy.actor[0].weight)
    assert evals.make_env(address).spec.id == "CartPole-v1"
    for wrong, message in {"hf://lab/nothing": "answered 404", "hf://lab": "OWNER/NAME"}.items():
        with pytest.raises(solorl.UserError, match=message):
            evals.load_policy(wrong)


@pytest.mark.thorough
def test_cards_commands_replay_and_retrain(hub):
    result = train(ppo, upload_model=True, env_kwargs={"sutton_barto_reward": True}, norm_adv=False)
    replay, retrain = re.findall(r"```bash\npython (.*)\n```", only(hub)[1]["README.md"].decode())
    assert json.loads(python(*words_of(replay), "--json").stdout)["returns"] == result.evaluation.returns
    python(*words_of(retrain), "--run-dir", "again")
    assert same_weights(result.run_dir, "again") and len(hub.repos) == 1


def test_retrain_command_keeps_a_flag_whose_default_follows_the_budget(hub):
    train(dqn, upload_model=True, learning_starts=(usual := int(dqn.Args.learning_starts)))
    assert f"--learning-starts={usual}" in only(hub)[1]["README.md"].decode()


def test_first_model_is_named_without_its_folders_even_once_it_is_gone(hub):
    train(ppo, init_from=str(train(ppo, run_dir="acme/first").run_dir), run_dir="second")
    shutil.rmtree("acme")
    ppo.train(ppo.Args(resume="second", upload_model=True))
    assert b"acme" not in everything_in(only(hub)[1])


def test_no_local_path_goes_up(hub, tmp_path):
    folder = folder_of(record("CartPole-v1"))
    settings = {"dataset": str(folder), "total_updates": 2, "hidden_size": 8, "eval_episodes": 1}
    start = bc.train(bc.Args(**settings, run_dir=str(tmp_path / "first"))).run_dir
    more = {"init_from": str(start), "reset_options": {"log": tmp_path / "log.txt"}, "wandb_entity": tmp_path.name}
    bc.train(bc.Args(**settings, **more, run_dir=str(tmp_path / "second"), upload_model=True))
    address, files = only(hub)
    archive = zipfile.ZipFile(io.BytesIO(files["model.pt"]))
    for contents in (*files.values(), *map(archive.read, archive.namelist())):
        assert tmp_path.name.encode() not in contents
    assert "--dataset=data-v0" in files["README.md"].decode()
    assert evals.evaluate(address, reset_options={"log": "mine.txt"}).mean > 0


@pytest.mark.parametrize(
    ("given", "left"),
    [
        ("/home/ann/my data/prices.csv", "prices.csv"),
        (r"C:\Users\Ann Lee\prices.csv", "prices.csv"),
        (r"\\server\share\prices.csv", "prices.csv"),
        ("~/data/prices.csv", "prices.csv"),
        ("~ann/acme/prices.csv", "prices.csv"),
        ("/home/o'brien/acme/prices.csv", "prices.csv"),
        ("a.csv:/home/ann/b.csv", "b.csv"),
        *((text, text) for text in ("profit / risk", r"\d+", "/")),
        ("../ann/prices.csv", "prices.csv"),
        ("sqlite:////home/ann/prices.db", "prices.db"),
        ("file:///home/ann/prices.csv", "prices.csv"),
        *((text, text) for text in ("ALE/Pong-v5", "mine/hopper-v0", "hf://lab/model", "my.envs:Maze-v0", "", ".")),
    ],
)
def test_only_folders_are_taken_out(given, left):
    assert without_folders({"a": [given]}) == {"a": [left]}


def everything_in(files):
    archive = zipfile.ZipFile(io.BytesIO(files["model.pt"]))
    return b"".join([*files.values(), *map(archive.read, archive.namelist())])


class Account(gym.Wrapper):
    def __init__(self, env=None, password="", folders=(), pay=1):
        super().__init__(env or gym.make("CartPole-v1"))
        assert password.startswith("hunter")
        self.pay = pay

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, self.pay * reward, *rest


SECRETS = {
    "env_id": "test_hub:Account",
    "env_kwargs": {"password": "hunter1", "folders": [{"hunter2/prices": 1}], "pay": 3},
    "eval_env_kwargs": {"password": "hunter3"},
    "reset_options": {"token": Path("hunter4"), "low": -0.01},
    "env_wrapper": ("test_hub:Account", '{"password": "hunter5", "pay": 2}'),
}


def test_text_in_arguments_stays_here_and_is_asked_for_by_name(hub):
    result = train(ppo, **SECRETS, upload_model=True)
    address, files = only(hub)
    assert b"hunter" not in everything_in(files) and list(hub.is_public.values()) == [False]
    with pytest.raises(solorl.UserError, match=r"password.*folders.*token.*test_hub:Account.*password"):
        evals.evaluate(address)
    given = {"env_kwargs": {"password": "hunter", "folders": []}, "reset_options": {"token": ""}}
    given |= {name: SECRETS[name] for name in ("env_id", "env_wrapper")}
    assert evals.evaluate(address, eval_episodes=2, **given) == result.evaluation
    assert evals.make_env(address, **given).get_wrapper_attr("pay") == 2
    with pytest.raises(solorl.UserError, match="Give your own"):
        train(ppo, env_kwargs={"password": "<withheld>"})


def test_text_and_the_public_each_take_a_flag_and_a_resume_inherits_none(hub):
    run_dir = train(ppo, **SECRETS, upload_model=True, share_env_kwargs=True).run_dir
    assert b"hunter5" in everything_in(only(hub)[1])
    assert script_command(ppo, "--resume", run_dir, "--total-timesteps", 320) == 0
    ppo.train(ppo.Args(resume=str(run_dir), total_timesteps=384))
    assert script_command(ppo, "--config", run_dir / "config.json") == 0 and len(hub.commits) == 1
    assert script_command(ppo, "--resume", run_dir, "--upload-model", "--hf-public") == 0
    private, public = hub.repos
    assert hub.is_public == {private: False, public: True} and b"hunter" not in everything_in(hub.repos[public])


def test_repository_that_was_made_public_gets_no_private_upload(hub):
    run_dir = train(ppo, upload_model=True).run_dir
    hub.is_public = dict.fromkeys(hub.repos, True)
    assert script_command(ppo, "--resume", run_dir, "--total-timesteps", 320, "--upload-model") == 2
    assert len(hub.commits) == 1


def test_interrupted_run_prints_the_flags_that_publish_it(hub, tripwire, capsys):
    tripwire(100, "SIGINT")
    assert script_command(ppo, *flags(ppo, **on_probe(ppo, "Tripwire"), upload_model=True)) == 130
    assert capsys.readouterr().err.endswith(" --upload-model\n") and not hub.repos


@needs_wandb
def test_text_in_arguments_does_not_go_to_wandb():
    Path("a.json").write_text(json.dumps({name: SECRETS[name] for name in ("env_id", "env_wrapper")}))
    words = "--config", "a.json", "--env-kwargs", '{"password": "hunter1", "pay": 1234567}'
    python(ppo.__file__, *flags(ppo, env_id=None, run_dir="run", track=True), *words)
    (folder,) = Path("run/wandb").glob("offline-run-*")
    sent = b"".join(path.read_bytes() for path in [*folder.glob("*.wandb"), *folder.glob("files/*.*")])
    assert b"1234567" in sent and b"hunter" not in sent


@needs_wandb
def test_wandbs_config_has_no_local_path(monkeypatch, tmp_path):
    start, sent = train(ppo, run_dir=str(tmp_path / "first")).run_dir, {}
    monkeypatch.setattr("wandb.init", lambda **given: sent.update(given["config"]) or mock.MagicMock())
    train(ppo, init_from=str(start), run_dir=str(tmp_path / "second"), track=True)
    assert sent["init_from"] == "first" and tmp_path.name not in repr(sent)


def test_published_model_has_no_real_observation(hub):
    real = load(train(ppo, upload_model=True).run_dir / "model.pt")["fingerprint"]["obs"][:8]
    shared = load(io.BytesIO(only(hub)[1]["model.pt"]))["fingerprint"]["obs"]
    train(ppo, upload_model=True, seed=2)
    other = load(io.BytesIO([*hub.repos.values()][-1]["model.pt"]))["fingerprint"]["obs"]
    assert shared.equal(other) and not torch.isin(real, shared).any()


def test_revision_pins_a_model(hub, capsys):
    first = train(ppo, upload_model=True)
    (pinned,) = re.findall("hf://.*@[0-9a-f]{40}", capsys.readouterr().out)
    second = ppo.train(ppo.Args(resume=str(first.run_dir), total_timesteps=320, upload_model=True))
    for address, result in {pinned: first, Path(pinned): first, only(hub)[0]: second}.items():
        assert evals.load_policy(address).actor[0].weight.equal(result.policy.actor[0].weight)


@pytest.mark.parametrize(
    "env",
    [
        *(
            {"env_id": env_id}
            for env_id in ("planted:CartPole-v1", "planted", "planted.x", "shimmy:GymV26Environment-v0")
        ),
        {"env_id": "gymnax/CartPole-v1", "env_kwargs": {"solorl_module": "planted"}},
    ],
    ids=str,
)
def test_model_chooses_no_import(env):
    Path("planted.py").write_text("raise SystemExit('imported')")
    model = load(train(ppo, run_dir="run").run_dir / "model.pt")
    torch.save(model | {"env": model["env"] | env}, "model.pt")
    for load_it in (evals.evaluate, evals.make_env):
        with pytest.raises(solorl.UserError, match=f"If you trust it, add: --env-id {env['env_id']}"):
            load_it("model.pt")


def test_supported_package_is_not_taken_from_the_working_directory():
    train(mappo, env_id="mpe2.simple_v3", run_dir="run")
    Path("mpe2.py").write_text("raise SystemExit('imported')")
    Path("minigrid.py").write_text("raise SystemExit('imported')")
    model = load("run/model.pt")
    torch.save(model | {"env": model["env"] | {"env_id": "os:MiniGrid-Empty-5x5-v0"}}, "odd.pt")
    assert "imported" not in python("-P", "-m", "evals", "--model-path", "odd.pt", succeeds=False).stderr
    assert "Mean return" in python("-P", "-m", "evals", "--model-path", "run").stdout


def test_failed_upload_loses_nothing_and_is_repeated(hub, capsys):
    hub.refuses = True
    assert script_command(ppo, *flags(ppo, run_dir="run"), "--upload-model") == 2
    assert re.search("answered 403.*--resume run --upload-model", capsys.readouterr().err)
    evaluation, hub.refuses = Path("run/eval.json").read_bytes(), False
    for _ in range(2):
        assert script_command(ppo, "--resume", "run", "--upload-model") == 0
    assert only(hub)[0].startswith("hf://me/") and only(hub)[1]["eval.json"] == evaluation.strip()


def test_missing_token_is_found_before_training(hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(solorl.UserError, match="token"):
        train(ppo, upload_model=True)
    assert not Path("runs").exists()


def test_downloaded_model_cannot_choose_code_to_run(hub):
    copy = edited(ppo, "nn.Tanh}", "nn.GELU}", "mine.py")
    train(copy, upload_model=True, env_wrapper=("gymnasium.wrappers:TimeAwareObservation",))
    address, files = only(hub)
    with pytest.raises(solorl.UserError, match="--script"):
        evals.evaluate(address)
    with pytest.raises(solorl.UserError, match="only if you name it again"):
        evals.evaluate(address, script="mine.py")
    assert "read that first" in files["README.md"].decode() and not list(Path("hf").rglob("script.py"))
