"""scripts/setup in a copy of the project, with a pip that only notes what it is asked."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jobs import ROOT

PIP = """
import os, pathlib, sys
print("pip", *sys.argv[1:], file=sys.stderr)
if "--constraint" in sys.argv:
    print(pathlib.Path(sys.argv[sys.argv.index("--constraint") + 1]).read_text(), file=sys.stderr)
elif "--index-url" in sys.argv:
    os.rename("index/torch-1.dist-info", "tools/torch-1.dist-info")
"""
PYTHON = f"""#!/bin/sh
[ "$1 $2" = "-m venv" ] && exec "{sys.executable}" -m venv --without-pip "$3"
PYTHONPATH=$PWD/site exec "{sys.executable}" -S "$@"
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    Path(path).chmod(0o755)


def put_torch(folder, version):
    write(f"{folder}/torch-1.dist-info/METADATA", f"Name: torch\nVersion: {version}\n")


@pytest.fixture(autouse=True)
def project(in_scratch_folder):
    write("scripts/setup", (ROOT / "scripts/setup").read_text())
    shutil.copy(ROOT / "setup.cfg", ".")
    write("constraints.txt", "numpy==2.4.6\ntorch==2.13.0\n")
    write("tools/pip.py", PIP)
    write("tools/python3", PYTHON)
    write("tools/nvidia-smi", "#!/bin/sh\necho 535.1; echo 535.1\n")


def setup_says(*words, **variables):
    tools = str(Path("tools").absolute())
    env = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": tools} | variables
    result = subprocess.run(["scripts/setup", *words], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gets the CUDA build")
def test_it_tells_of_the_large_download_first_and_is_silent_when_repeated():
    put_torch("site", "2.5.1")  # too old to keep
    notice, _, install = setup_says().partition("pip install")
    for fact in "2.7 GB", "580 or later (this host has 535.1)", "TORCH=cpu":
        assert fact in notice
    assert "\ntorch==2.13.0\n" in install
    assert setup_says() == ""


def test_a_torch_that_the_interpreter_has_is_kept():
    put_torch("site", "2.7.0+site")
    said = setup_says()
    assert "Keeping torch 2.7.0+site" in said
    assert "\nnumpy==2.4.6\ntorch==2.7.0+site\n" in said
    assert "2.7 GB" not in said


def test_another_build_is_installed_once_and_then_kept():
    put_torch("index", "2.13.0+cu126")
    assert "torch==2.13.0+cu126 --index-url" in setup_says(TORCH="cu126")
    assert setup_says(TORCH="cu126") == ""
    assert "\ntorch==2.13.0+cu126\n" in setup_says("viz")


def test_the_oldest_environment_is_apart_and_takes_the_lower_bounds():
    assert "\ntorch==2.6\n" in setup_says("--oldest")
    assert [path.name for path in Path().glob(".venv*")] == [".venv-oldest"]


def test_with_uv_pip_installs_only_torch_and_uv():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", ".venv"], check=True)
    write(".venv/bin/uv", '#!/bin/sh\necho uv "$@"\n')
    by_pip, _, by_uv = setup_says("viz", INSTALLER="uv").partition("uv pip install")
    assert "pins.txt torch uv\n" in by_pip
    assert "--editable" not in by_pip
    assert "pins.txt --editable .[" in by_uv
