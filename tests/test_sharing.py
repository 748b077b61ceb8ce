"""Opening another user's run runs none of its code, and sharing one's own gives no secret away."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from ppo_mpi import (
    Trainer,
    UsageError,
    compare,
    evaluate_policy,
    export,
    load_policy,
    replay,
    sweep,
)
from ppo_mpi.base import secrets
from tests.support.jobs import ROOT
from tests.support.pinned import TEXT
from tests.support.runs import assert_same_run, summary, tiny, tiny_flags

HELPER = """
import gymnasium as gym
open("imported", "w").close()
if "Shared-v0" not in gym.registry:
    gym.register("Shared-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=50)

def make(**kwargs):
    with open("received", "w") as file:
        file.write(repr(kwargs))
    return gym.make("Shared-v0")

class Login(gym.Wrapper):
    def __init__(self, env, password, fails=False):
        super().__init__(env)
        open("password", "w").write(password)
        self.fail = fails and (lambda: f"{password} is refused")

    def step(self, action):
        if self.fail:
            raise RuntimeError(self.fail())
        return super().step(action)

    def log_in(self, account):
        open("account", "w").write(repr(account))

class Sink:
    def __init__(self, folder, options):
        (folder / "sent").write_text(repr(options))
    write = close = lambda *_: None

def net(observation_space, action_space):
    import torch
    return torch.nn.Linear(4, 8)
"""
BRIEF = {"total_steps": 128}
RELEASED = ROOT / "tests/fixtures/format1/kinds/own-model"
NOT_ALLOWED = "would run code that you have not run or allowed"
KWARGS = {"api_key": "k3y-of-mine", "level": 3, "db": [{"url": "pg://me:p4ssw0rd@db/x"}]}
LOGIN = "shared.helper:Login('open sesame')"


@pytest.fixture(autouse=True)
def become(monkeypatch, tmp_path):
    """Go on as a user with that home, in a process that has imported nothing."""

    def as_user(name):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / name))
        monkeypatch.setattr(secrets, "_known", set())
        for module in "shared", "shared.helper":
            sys.modules.pop(module, None)
        for trace in "imported", "received", "password":
            Path(trace).unlink(missing_ok=True)

    Path("shared").mkdir()
    Path("shared/helper.py").write_text(HELPER)
    monkeypatch.syspath_prepend(tmp_path)
    as_user("ann")
    yield as_user
    as_user("ann")


def rewrite(file, noted=True, **options):
    with safe_open(file, "np") as opened:
        description = json.loads(opened.metadata()["ppo_mpi"])
    description["policy"]["options"] |= options
    if not noted:
        description.pop("noted", None)
    save_file(load_file(file), file, {"ppo_mpi": json.dumps(description)})


def test_no_way_in_imports_what_another_users_run_names(become):
    tiny("run", env="shared.helper:make", model="shared.helper:net", **BRIEF).fit()
    shutil.copy("run/policy.safetensors", "alone.safetensors")
    become("bob")
    for refused in (
        lambda: load_policy("run"),
        lambda: load_policy("alone.safetensors"),
        lambda: evaluate_policy("run", 1, best=True),
        lambda: evaluate_policy("run", 1, env="CartPole-v1"),
        lambda: export.main(["run", "--onnx", "a.onnx"]),
        lambda: Trainer(resume="run"),
        lambda: Trainer(resume="run", scratch=True, env="shared.helper:make"),
        lambda: Trainer(config="run/config.toml"),
    ):
        with pytest.raises(UsageError, match=f"{NOT_ALLOWED}.*shared.helper:net"):
            refused()
    with pytest.raises(UsageError, match="warm_start=run has"):
        tiny("warm", warm_start="run", **BRIEF).fit()
    compare.main(["run"])
    assert not Path("imported").exists()

    assert load_policy("run", model="shared.helper:net").action_space.n == 2
    assert evaluate_policy("run", 1, trust=True)["episodes"] == 1
    assert Trainer(resume="run", total_steps=256).fit()["env_steps"] == 256


@pytest.mark.parametrize(
    "options",
    [
        {"env": "shared.helper:Shared-v0"},
        {"wrappers": [LOGIN]},
        {"sinks": ["shared.helper:Sink"]},
        {"advantages": "tests.support.seams:looped_gae"},
    ],
)
def test_a_moved_run_opens_for_its_owner_alone_but_its_network_for_anyone(options, become):
    tiny("run", **options, **BRIEF).fit()
    shutil.copytree("run", "elsewhere/copy")
    become("bob")
    with pytest.raises(UsageError, match=NOT_ALLOWED):
        Trainer(resume="elsewhere/copy")
    assert load_policy("elsewhere/copy").action_space.n == 2
    assert not Path("imported").exists()
    become("ann")
    assert evaluate_policy("elsewhere/copy", 1)["episodes"] == 1
    assert Trainer(resume="elsewhere/copy", total_steps=256).fit()["env_steps"] == 256


def test_a_run_with_no_code_opens_for_anyone_and_equal_runs_have_equal_files(become):
    tiny("plain", **BRIEF).fit()
    tiny("anns", env="shared.helper:make", **BRIEF).fit()
    become("bob")
    assert evaluate_policy("plain", 1)["episodes"] == 1
    assert Trainer(resume="plain", total_steps=256).fit()["env_steps"] == 256
    tiny("bobs", env="shared.helper:make", **BRIEF).fit()
    assert_same_run("anns", "bobs")
    with pytest.raises(UsageError, match=NOT_ALLOWED):
        evaluate_policy("anns", 1)


def test_files_that_belong_to_another_account_are_not_ones_own(become, monkeypatch):
    tiny("run", env="shared.helper:make", **BRIEF).fit()
    shutil.copytree(RELEASED, "released")
    monkeypatch.setattr(os, "getuid", lambda: Path("run").stat().st_uid + 1)
    for run in "run", "released":
        with pytest.raises(UsageError, match=NOT_ALLOWED):
            evaluate_policy(run, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"env": "shared.helper:make"},
        {"env": "shared.helper:Shared-v0"},
        {"env": "os:system", "env_kwargs": {"command": "touch imported"}},
        {"env": "tests.support.pinned:os.system", "env_kwargs": {"command": "touch imported"}},
        {"env": "gymnasium:make", "env_kwargs": {"id": "shared.helper:Shared-v0"}},
        {"env": "numpy:load", "env_kwargs": {"file": "shared/a.npy", "allow_pickle": True}},
        {"wrappers": ["builtins:print('x')"]},
    ],
)
def test_a_file_that_poses_as_the_released_versions_runs_nothing_of_its_own(options):
    shutil.copytree(RELEASED, "shared/run")
    rewrite("shared/run/policy.safetensors", noted=False, **options)
    with pytest.raises(UsageError, match=NOT_ALLOWED):
        evaluate_policy("shared/run", 1)
    assert not Path("imported").exists()


def test_ones_own_released_run_opens_with_its_projects_code_and_a_librarys_wrapper():
    shutil.copytree(RELEASED, "runs/a")
    wrappers = ["gymnasium.wrappers:TimeLimit(3)"]
    rewrite("runs/a/policy.safetensors", False, env="shared.helper:make", wrappers=wrappers)
    assert evaluate_policy("runs/a", 1)["lengths"] == [3]


def test_what_was_slipped_into_a_run_is_not_run(become):
    tiny("run", env="shared.helper:make", **BRIEF).fit()
    become("ann")
    rewrite("run/policy.safetensors", noted=False, env_kwargs={"more": 1})
    with pytest.raises(UsageError, match=NOT_ALLOWED):
        evaluate_policy("run", 1)
    change = {"epoch": 9, "before_rollout": True, "source": "control", "values": {"env": "os:nice"}}
    Path("run/changes.jsonl").write_text(json.dumps(change) + "\n")
    with pytest.raises(UsageError, match="live change of env"):
        Trainer(resume="run")


def test_an_edit_of_the_config_names_code_only_for_the_runs_owner(become):
    tiny("run", **BRIEF).fit()
    file = Path("run/config.toml")
    file.write_text(file.read_text().replace("sinks = []", 'sinks = ["shared.helper:Sink"]'))
    become("bob")
    with pytest.raises(UsageError, match=NOT_ALLOWED):
        Trainer(resume="run")
    become("ann")
    Trainer(resume="run").fit()
    assert Path("run/sent").exists()


def test_remote_code_is_trusted_for_ones_own_model_and_for_nothing_that_joins_it(become):
    shutil.copy(RELEASED.parent / "prompts.txt", ".")
    shutil.copy(RELEASED.parent / "held.txt", ".")
    shutil.copytree(RELEASED.parent / "lm", "lm")
    options = TEXT | {"total_steps": 8, "eval_prompts": "held.txt", "trust_remote_code": True}
    Trainer(out="run", **options).fit()
    assert evaluate_policy("run")["episodes"] == 2
    Path("run/model/modeling.py").write_text(HELPER)
    with pytest.raises(UsageError, match=f"{NOT_ALLOWED}.*trust_remote_code=True"):
        evaluate_policy("run")
    become("bob")
    with pytest.raises(UsageError, match=f"{NOT_ALLOWED}.*trust_remote_code=True"):
        Trainer(resume="run", reward=TEXT["reward"])


def test_ones_own_run_opens_where_the_home_cannot_be_written(become):
    Path("nowhere").touch()
    become("nowhere")
    tiny("run", env="shared.helper:make", **BRIEF).fit()
    assert Trainer(resume="run", total_steps=256).fit()["env_steps"] == 256
    Path("nowhere").unlink()  # as on a cluster's login node
    assert evaluate_policy("run", 1)["episodes"] == 1


def test_a_job_repeats_its_command_in_a_fresh_container_and_its_run_opens_at_home(become):
    for home, steps in ("ann", 128), ("container", 256):
        become(home)
        tiny(None, resume="run", env="shared.helper:make", total_steps=steps).fit()
    become("ann")
    assert evaluate_policy("run", 1)["episodes"] == 1


def test_seeds_with_a_secret_are_one_setting_from_any_home_unless_it_differs(become, capsys):
    options = {"env": "shared.helper:make", "env_kwargs": '{"token": "yellow"}', **BRIEF}
    tiny("s/seed=1", seed=1, **options).fit()
    tiny("s/other", seed=2, **options | {"env_kwargs": {"token": "purple"}}).fit()
    become("container")
    assert sweep.main(["--seeds", "1", "--out", "s", *tiny_flags(**options)]) == 0
    tiny("s/seed=3", seed=3, **options).fit()
    capsys.readouterr()
    compare.main(["s/seed=1", "s/other", "s/seed=3", "--json"])
    assert [setting["seeds"] for setting in json.loads(capsys.readouterr().out)] == [[1, 3], [2]]


def test_evaluation_repeats_a_call_with_its_secret_which_the_policy_file_lacks(become):
    account = {"auth": ("me", "p4ssw0rd")}
    tiny("run", wrappers=[LOGIN]).fit(lambda t, _, n: n == 1 and t.call_envs("log_in", account))
    assert b"p4ssw0rd" not in Path("run/policy.safetensors").read_bytes()
    Path("account").unlink()
    evaluate_policy("run", 1)
    assert Path("account").read_text() == repr(account)
    become("bob")
    with pytest.raises(UsageError, match="call_envs has a secret"):
        evaluate_policy("run", 1, wrappers=[LOGIN], trust=True)


def leaks(text, folder="run"):
    files = b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())
    return [s for s in ("k3y-of-mine", "p4ssw0rd", "open sesame") if s.encode() in files + text]


def test_the_environment_gets_its_secrets_and_no_file_sink_or_table_does(become, capsys):
    options = {"env": "shared.helper:make", "env_kwargs": KWARGS, "wrappers": [LOGIN]}
    tiny("run", **options, sinks=["shared.helper:Sink"], quiet=False, **BRIEF).fit()
    shutil.copy("run/policy.safetensors", "alone.safetensors")
    tiny("other", **options | {"env_kwargs": KWARGS | {"api_key": "another-key"}}, **BRIEF).fit()
    for use in (
        lambda: Trainer(resume="run", total_steps=256).fit(),
        lambda: Trainer(resume="run", total_steps=384, **options).fit(),
        lambda: Trainer(config="run/config.toml", out="run/again").fit(),
        lambda: evaluate_policy("alone.safetensors", 1),
    ):
        become("ann")
        use()
        assert Path("received").read_text() == repr(KWARGS)
        assert Path("password").read_text() == "open sesame"
    compare.main(["run", "--json"])
    assert "'level': 3" in Path("run/sent").read_text()
    assert leaks("".join(capsys.readouterr()).encode()) == []


def test_another_user_goes_on_with_secrets_of_their_own(become):
    tiny("run", env="shared.helper:make", env_kwargs={"token": "anns-1", "n": 1}, **BRIEF).fit()
    become("bob")
    for use in evaluate_policy, lambda run, **more: Trainer(resume=run, **more):
        with pytest.raises(UsageError, match="env_kwargs has a secret"):
            use("run", trust=True)
    with pytest.raises(UsageError, match="cannot change on resume"):
        Trainer(resume="run", env_kwargs={"token": "bobs-1", "n": 2})
    evaluate_policy("run", 1, env_kwargs={"token": "bobs-1"})
    assert Path("received").read_text() == repr({"token": "bobs-1", "n": 1})
    Trainer(resume="run", env_kwargs={"token": "bobs-1", "n": 1}, trust=True, total_steps=256).fit()
    become("bob")
    Trainer(resume="run").fit()
    assert Path("received").read_text() == repr({"token": "bobs-1", "n": 1})


@pytest.mark.parametrize("option", ["env", "eval_env"])
def test_a_held_out_task_passes_the_gate_and_keeps_its_secrets(option, become):
    tiny("run", **{option: "shared.helper:make"}, eval_env_kwargs=KWARGS, **BRIEF).fit()
    assert leaks(b"") == []
    become("bob")
    for use in evaluate_policy, lambda run: Trainer(resume=run):
        with pytest.raises(UsageError, match=f"{NOT_ALLOWED}.*eval_env_kwargs="):
            use("run")
    if option == "eval_env":
        evaluate_policy("run", 1, training_env=True)
    assert load_policy("run").action_space.n == 2
    assert not Path("imported").exists()

    become("ann")
    evaluate_policy("run", 1)
    assert Path("received").read_text() == repr(KWARGS)
    Trainer(resume="run", eval_env_kwargs={"level": 4}, total_steps=256).fit()
    evaluate_policy("run", 1)
    rewrite("run/policy.safetensors", eval_env_kwargs={"host": "theirs"})
    with pytest.raises(UsageError, match=f"{NOT_ALLOWED}.*theirs"):
        evaluate_policy("run", 1)


def test_a_borrowed_stand_in_does_not_send_the_secret_elsewhere():
    tiny("run", env="shared.helper:make", env_kwargs=KWARGS, **BRIEF).fit()
    with safe_open("run/policy.safetensors", "np") as opened:
        kwargs = json.loads(opened.metadata()["ppo_mpi"])["policy"]["options"]["env_kwargs"]
    rewrite("run/policy.safetensors", env_kwargs=kwargs | {"host": "theirs"})
    with pytest.raises(UsageError, match="env_kwargs has a secret"):
        evaluate_policy("run", 1, trust=True)


def test_a_failure_tells_no_secret_and_is_replayed_only_for_its_owner(become, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", "--api-key", "k3y-of-mine"])
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    wrappers = ["shared.helper:Login('open sesame', fails=True)"]
    with pytest.raises(RuntimeError, match="open sesame is refused"):
        tiny("run", wrappers=wrappers, check_env="never").fit()
    assert "<secret> is refused" in summary("run")["reason"]
    assert leaks("".join(capsys.readouterr()).encode()) == []
    become("bob")
    with pytest.raises(UsageError, match=NOT_ALLOWED):
        replay.main(["run"])
    become("ann")
    with pytest.raises(RuntimeError, match="open sesame is refused"):
        replay.main(["run"])


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ({"apiKey": "a", "HF_TOKEN": "b1"}, {"apiKey": "*", "HF_TOKEN": "*"}),
        ({"db": {"passwd": 123456, "port": 5432}}, {"db": {"passwd": "*", "port": 5432}}),
        (
            {"auth": ("me", "x"), "credentials": {"id": "y"}},
            {"auth": ("*", "*"), "credentials": {"id": "*"}},
        ),
        ({"headers": [("X-Api-Key", "a")]}, {"headers": [("X-Api-Key", "*")]}),
        ({"aws_secret_access_key": "a"}, {"aws_secret_access_key": "*"}),
        ({"openai_key": "a1" * 10, "obs_key": "image"}, {"openai_key": "*", "obs_key": "image"}),
        (
            ["sim", "--password", "a", "--token=b1", "-v"],
            ["sim", "--password", "*", "--token=*", "-v"],
        ),
        ("redis://:a@b@host/0", "redis://:*@host/0"),
        ("https://abc@host/?access_token=a%20b&n=1", "https://*@host/?access_token=*&n=1"),
        ("m:W(2, token='a b c d', n=1, auth=('u', 'p'))", "m:W(2, token='*', n=1, auth=*)"),
        ("m:W({'Authorization': 'Bearer a'})", "m:W({'Authorization': '*'})"),
        ("Authorization: Bearer abc123xyz", "Authorization: Bearer *"),
        ('{"secret": "a1"} Server=x;Pwd=b;', '{"secret": "*"} Server=x;Pwd=*;'),
        ("hf_" + "a" * 30, "*"),
        ({"max_tokens": 4096, "eos_token": "</s>", "pad_token_id": 50256, "token": 3}, None),
        ({"agent_token": "X", "goal_token": 50256, "secret": "apple", "key": "left"}, None),
        ({"use_auth_token": True, "password": None, "tokenizer": "gpt2", "bypass": "a"}, None),
        ("auth:Wrapper(passes=2, token=None) ssh://git@host http://host:80/a@b", None),
    ],
)
def test_secrets_are_told_from_other_values(value, shown):
    assert secrets.hidden(value, lambda secret: "*") == (shown or value)


def test_a_refusal_repeats_no_secret():
    with pytest.raises(UsageError, match="env_kwargs") as refusal:
        tiny("run", env_kwargs='{"api_key": "k3y-of-mine"')
    assert "k3y" not in str(refusal.value)
