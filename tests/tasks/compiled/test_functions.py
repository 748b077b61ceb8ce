"""The cache's key must change with anything that compiled code would freeze."""

import sys
from types import ModuleType

import numba
import pytest

from ppo_mpi.tasks.compiled.jit import Functions

SOURCE = """
import math, numba, numpy as np, helpers
LIMIT, TABLE, PAIR = 3, np.zeros(2000), (1, (2.0, 3))
class Rules:
    bonus = 1
@numba.njit
def jitted(x):
    return x * 5
def make(scale):
    def advance(x, shift=7):
        nested = sum([LIMIT for _ in range(2)])
        return scale * (nested + TABLE[x] + PAIR[1][0] + Rules.bonus + jitted(x) + helpers.f(x) + math.cos(0) + shift)
    return advance
advance = make(2)
"""  # noqa: E501
TRUNCATING = "njit('int64(float64)')\ndef jitted(x):\n    return x * 5.9"
HELPERS = "OFFSET = 4\ndef f(x): return x + OFFSET"


@pytest.fixture
def load(monkeypatch):
    def load(old="", new=""):
        helpers, scope = ModuleType("helpers"), {"__name__": "mine"}
        exec(HELPERS.replace(old, new), vars(helpers))
        monkeypatch.setitem(sys.modules, "helpers", helpers)
        exec(SOURCE.replace(old, new), scope)
        functions = Functions()
        return functions.compiled(scope["advance"]), functions.finish(), functions.can_be_cached

    return load


def test_equal_code_has_one_fingerprint_and_computes_what_python_does(load):
    advance, *key = load()
    assert key == [load()[1], True]
    caller = numba.njit(lambda x: advance(x))
    assert caller(1) == 2 * (6 + 0 + 2 + 1 + 5 + 5 + 1 + 7)
    with pytest.raises(IndexError):
        caller(2000)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 3,", "= 3.0,"),
        ("np.zeros(2000)", "np.eye(1, 2000, 1000)[0]"),
        ("(2.0, 3)", "(2.5, 3)"),
        ("bonus = 1", "bonus = 2"),
        ("x * 5", "x * 6"),
        ("x + OFFSET", "x - OFFSET"),
        ("OFFSET = 4", "OFFSET = 5"),
        ("make(2)", "make(3)"),
        ("shift=7", "shift=8"),
        ("math.cos", "math.sin"),
    ],
)
def test_any_change_gives_another_fingerprint(load, old, new):
    assert load(old, new)[1] != load()[1]


def test_code_that_cannot_be_seen_into_is_never_cached(load):
    assert not load("@numba.njit", "@numba.vectorize")[2]


def test_a_helper_with_a_signature_keeps_it(load):
    advance, _, _ = load("njit\ndef jitted(x):\n    return x * 5", TRUNCATING)
    assert numba.njit(lambda x: advance(x))(1) == 2 * (6 + 0 + 2 + 1 + 5 + 5 + 1 + 7)
