import re

from ppo_mpi.config.options import OPTIONS
from tests.support.jobs import ROOT, python

PAGE = ROOT / "docs" / "options.md"


def test_the_options_page_is_current():
    fresh = python(ROOT / "scripts" / "options-page", "--print", encoding="utf-8").stdout
    assert PAGE.read_text(encoding="utf-8") == fresh, "Run scripts/options-page."


def test_the_options_page_states_every_option_and_its_upper_limit():
    rows = dict(re.findall(r"^\| `(\w+)` (.*)", PAGE.read_text(encoding="utf-8"), re.MULTILINE))
    assert list(rows) == list(OPTIONS)
    for name, option in OPTIONS.items():
        assert option.high is None or f"≤ {option.high:,}" in rows[name]
