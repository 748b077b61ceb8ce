import re

import pytest

from tests.support.jobs import RANK_COUNTS, ROOT, python


@pytest.mark.parametrize("ranks", RANK_COUNTS)
def test_the_mpi_tests_pass_on_every_rank(ranks):
    # mpi4py's runner and -x turn one rank's failure into an abort; the limit ends any other hang.
    words = ["-m", "mpi4py", "-m", "pytest", "-xq", "--only-mpi", "-p", "no:cacheprovider"]
    words += ["-p", "pytest_mpi"]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = python(*words, ranks=ranks, env=env, cwd=ROOT, timeout=600)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    passed = re.findall(r"(\d+) passed", result.stdout)
    assert len(passed) == ranks, output
    assert len(set(passed)) == 1, output
    assert not re.search(r"\d+ skipped", result.stdout), output
