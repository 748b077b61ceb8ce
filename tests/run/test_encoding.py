import json
import random
from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load, save

from ppo_mpi.base.encoding import Unstorable, decode, encode

KEYS = st.text(max_size=3) | st.sampled_from(["$", "value"]) | st.integers()
LEAVES = st.none() | st.booleans() | st.floats() | st.binary(max_size=4) | KEYS
TREES = st.recursive(
    LEAVES, lambda t: st.lists(t) | st.tuples(t, t) | st.dictionaries(KEYS, t), max_leaves=8
)


def through_files(value):
    arrays = {}
    text = json.dumps(encode(value, arrays), allow_nan=False)
    return decode(json.loads(text), load(save(arrays)))


@given(TREES)
def test_plain_values_come_back_with_their_types(tree):
    assert repr(through_files(tree)) == repr(tree)


@pytest.mark.parametrize(
    "value",
    [
        np.arange(6, dtype=np.int16).reshape(2, 3).T,
        np.zeros((0, 2)),
        np.array(2.5),
        np.array([True, False]),
        np.float32(0.1),
        np.float64("inf"),
        np.uint64(2**64 - 1),
        deque([1, 2], maxlen=2),
        {3},
    ],
    ids=repr,
)
def test_arrays_and_collections_come_back_with_their_types(value):
    back = through_files(value)
    assert (type(back), repr(back)) == (type(value), repr(value))


@pytest.mark.parametrize("generator", [np.random.default_rng(1), random.Random(1)])
def test_a_generator_goes_on_with_the_same_draws(generator):
    assert through_files(generator).random() == generator.random()


@pytest.mark.parametrize("value", [object(), np.array(["a"]), len])
def test_what_only_pickle_could_hold_is_refused(value):
    with pytest.raises(Unstorable):
        encode({"inner": [value]}, {})
