"""The benchmarks take too long to run here, and some need other environments."""

import ast

import pytest

from tests.support.jobs import ROOT

SCRIPTS = sorted(path.relative_to(ROOT) for path in ROOT.glob("benchmarks/**/*.py"))


def imports_from_the_package(script):
    for node in ast.walk(ast.parse((ROOT / script).read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("ppo_mpi"):
            yield node.module, [alias.name for alias in node.names]


@pytest.mark.parametrize(
    "script", [s for s in SCRIPTS if any(imports_from_the_package(s))], ids=str
)
def test_what_a_benchmark_imports_from_the_package_exists(script):
    for module, names in imports_from_the_package(script):
        found = __import__(module, fromlist=names)
        assert [name for name in names if not hasattr(found, name)] == []
