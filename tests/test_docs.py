"""The manual holds: its marked blocks run, its links lead somewhere, and its reference is whole."""

import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import ppo_mpi
import ppo_mpi.buffers
from ppo_mpi.__main__ import COMMANDS, main
from tests.support.jobs import OPEN_MPI, ROOT, TIMEOUT, mpirun

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKED = re.compile(r"^<!-- run -->\n```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
API = (ROOT / "docs" / "api.md").read_text()


@pytest.fixture
def command(monkeypatch):
    """Runs `ppo-mpi WORDS` in this process, which saves importing the libraries for each."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["ppo-mpi", *words])
        return main()

    return run


def shell(line):
    path = [str(Path(mpirun()).parent), str(Path(sys.executable).parent), os.environ["PATH"]]
    env = os.environ | OPEN_MPI | {"PATH": os.pathsep.join(path)}
    return subprocess.call(["bash", "-c", line], env=env, stdin=subprocess.DEVNULL, timeout=TIMEOUT)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "<!-- run -->" in page.read_text()], ids=lambda p: p.name
)
def test_a_pages_marked_blocks_run_in_order(page, command):
    """A Python block that begins with `# name.py` is saved as that file."""
    blocks = MARKED.findall(page.read_text())
    assert len(blocks) == len(re.findall("^<!-- run -->", page.read_text(), re.MULTILINE))
    for language, code in blocks:
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), {"__name__": "__main__"})
        else:
            for line in code.replace("\\\n", "").splitlines():
                own = re.match(r"python -m ppo_mpi\.(.*)", line)
                status = command(*shlex.split(own[1], comments=True)) if own else shell(line)
                assert status == 0, line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}


def as_documented(name, value):
    """A callable's name with its parameters and their defaults; anything else's name alone."""
    if not callable(value) or value is ppo_mpi.UsageError:
        return f"`{name}`"
    parameters = inspect.signature(value).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`"


def undocumented(members, heading=None):
    text = API.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else API
    wanted = [as_documented(name, value) for name, value in members.items() if name[0] != "_"]
    return [entry for entry in wanted if entry not in " ".join(text.split())]


@pytest.mark.parametrize("package", [ppo_mpi, ppo_mpi.buffers], ids=lambda p: p.__name__)
def test_the_reference_has_every_public_name_with_its_parameters(package):
    assert undocumented({name: getattr(package, name) for name in package.__all__}) == []


@pytest.mark.parametrize("owner", [ppo_mpi.Trainer, ppo_mpi.buffers.ReplayBuffer])
def test_the_reference_has_every_member_with_its_parameters(owner):
    members = dict.fromkeys(inspect.get_annotations(owner)) | dict(inspect.getmembers(owner))
    assert undocumented(members, owner.__name__) == []


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_has_every_command_with_its_flags(name, command, capsys):
    (row,) = re.findall(rf"^\| \[`{name}`\].*", API, re.MULTILINE)
    with pytest.raises(SystemExit):
        command(name, "--help")
    usage = capsys.readouterr().out.split("\n\n")[0]
    documented, real = (set(re.findall(r"--[\w-]+", text)) for text in (row, usage))
    assert documented == real or name == "train"  # whose flags are on the options page


def test_the_reference_has_a_runs_files_and_columns_and_its_policys_members():
    trainer = ppo_mpi.Trainer("CartPole-v1", total_steps=512, eval_every=256, out="run", quiet=True)
    *_, (_, epoch_row) = trainer.fitter()
    files = [path.name + "/" * path.is_dir() for path in Path("run").iterdir()]
    assert (
        undocumented(dict.fromkeys([*files, *epoch_row, *trainer.metrics]), "The run folder") == []
    )
    policy = ppo_mpi.load_policy("run")
    assert undocumented(vars(type(policy)) | vars(policy), "load_policy") == []
