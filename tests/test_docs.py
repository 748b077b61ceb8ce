"""The manual holds: its marked commands run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jobs import OPEN_MPI, ROOT, TIMEOUT, mpirun

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKED = re.compile(r"^<!-- run -->\n```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "<!-- run -->" in page.read_text()], ids=lambda p: p.name
)
def test_a_pages_marked_blocks_run_in_order(page):
    blocks = MARKED.findall(page.read_text())
    assert len(blocks) == len(re.findall("^<!-- run -->", page.read_text(), re.MULTILINE))
    Path("examples").symlink_to(ROOT / "examples")
    path = [str(Path(mpirun()).parent), str(Path(sys.executable).parent), os.environ["PATH"]]
    for language, code in blocks:
        program = [sys.executable, "-c"] if language == "python" else ["bash", "-ec"]
        result = subprocess.run(
            [*program, code],
            env=os.environ | OPEN_MPI | {"PATH": os.pathsep.join(path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        assert result.returncode == 0, f"{code}\n{result.stdout}\n{result.stderr}"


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
