"""A stored run's config.toml, edited before a resume."""

import re
from pathlib import Path

import pytest

from ppo_mpi import Trainer, UsageError
from tests.support.endings import files
from tests.support.runs import TINY, assert_same_run, rows, tiny


def edit(**values):
    file = Path("run/config.toml")
    text = file.read_text()
    for name, value in values.items():
        text = re.sub(rf"(?m)^{name} = .*", f"{name} = {value}", text)
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")  # as Notepad saves it


def test_an_edit_does_what_the_same_flags_do():
    for out in "run", "flags":
        tiny(out).fit()
    edit(lr=0.01, total_steps=768, threads=2)
    assert Trainer(resume="run").fit()["env_steps"] == 768
    Trainer(resume="flags", lr=0.01, total_steps=768, threads=2).fit()
    assert_same_run("run", "flags")


def test_an_edit_counts_once_and_outlasts_the_first_command():
    def go_on(steps, **options):
        Trainer(resume="run", **TINY | {"env": "CartPole-v1", "total_steps": steps} | options).fit()

    go_on(128, lr=0.001)
    edit(lr=0.002)
    go_on(256, lr=0.001)
    go_on(384, lr=0.001)
    go_on(512, lr=0.003)
    go_on(640)
    assert [row["lr"] for row in rows("run", "metrics")] == [0.001, 0.002, 0.002, 0.003, 0.003]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"seed": 5}, "config.toml was edited. seed cannot change"),
        ({"lr": "-1"}, "config.toml: lr"),
    ],
)
def test_an_edit_that_cannot_apply_is_refused_by_name(values, message):
    tiny("run").fit()
    edit(**values)
    before = files("run")
    with pytest.raises(UsageError, match=message):
        Trainer(resume="run")
    assert files("run") == before
