import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from ppo_mpi import Trainer
from tests.support.runs import rows, tiny


@pytest.fixture(autouse=True)
def no_script(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *words], text=True).strip()


def resumed(capsys, total_steps):
    Trainer(resume="a", total_steps=total_steps).fit()
    return capsys.readouterr().err


def test_a_resume_names_the_libraries_and_the_cpu_that_changed_but_only_those_in_use(capsys):
    tiny("a", total_steps=128).fit()
    (row,) = rows("a", "provenance")
    assert (row["versions"]["numpy"], row["git"]) == (np.__version__, None)
    cpu = row["cpu"]
    row["versions"] |= {"numpy": "1.0", "torch": "1.0", "mpi4py": "1.0"}
    Path("a/provenance.jsonl").write_text(json.dumps(row | {"cpu": "Z80"}) + "\n")
    assert resumed(capsys, 256) == (
        "warning: This resume may not give the bits of an unbroken run: "
        f"numpy was 1.0 and is {np.__version__}; the CPU was Z80 and is {cpu}.\n"
    )
    assert resumed(capsys, 384) == ""
    assert [row["iteration"] for row in rows("a", "provenance")] == [0, 1, 2]


def test_a_resume_notices_that_the_users_code_changed(capsys):
    Path("task.py").write_text("reward = 1")
    git("init", "-q")
    git("add", "task.py")
    git("commit", "-qm", "First")
    first = git("rev-parse", "HEAD")
    tiny("a", total_steps=128).fit()
    assert rows("a", "provenance")[0]["git"] == {"commit": first, "edits": None}
    Path("task.py").write_text("reward = 20")
    assert "uncommitted edits" in resumed(capsys, 256)
    assert resumed(capsys, 384) == ""
    git("commit", "-qam", "Second")
    assert f"your git commit was {first[:12]} and is" in resumed(capsys, 512)
