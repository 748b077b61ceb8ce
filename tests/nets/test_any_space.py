import json
from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from ppo_mpi import UsageError, load_policy
from ppo_mpi.nets.codecs import ActionCodec, ObservationCodec
from ppo_mpi.nets.spaces import space_from_json, space_to_json
from tests.support.puzzles import AnySpaces, Spot
from tests.support.runs import rows, tiny

SHORT = {"num_envs": 2, "rollout_steps": 8, "batch_size": 8, "epochs": 1, "total_steps": 32}
shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
arrays = st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple)
bounds = st.sampled_from([(-1, 1), (2, 7), (3, 3), (0, np.inf), (-np.inf, -5), (-np.inf, np.inf)])
floats = st.sampled_from([np.float16, np.float32, np.float64])
leaves = st.one_of(
    st.builds(lambda b, shape, dtype: spaces.Box(*b, shape, dtype), bounds, shapes, floats),
    st.builds(spaces.Box, st.just(1), st.just(4), shapes, st.sampled_from([np.uint8, np.int64])),
    st.builds(spaces.Box, st.just(0), st.just(1), shapes, st.just(np.bool_)),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-3, 3)),
    st.builds(
        lambda shape, start: spaces.MultiDiscrete(np.full(shape, 3), start=np.full(shape, start)),
        arrays,
        st.integers(-2, 2),
    ),
    st.builds(spaces.MultiBinary, st.integers(1, 3) | arrays),
)
nested = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["z", "a/b", "é", "vector"]), inner, min_size=1).map(
            lambda parts: spaces.Dict(list(parts.items()))
        )
    ),
    max_leaves=5,
)


def trains(out, observation_space, action_space, **options):
    tiny(out, env=partial(AnySpaces, observation_space, action_space), **SHORT | options).fit()
    assert all(row["grad_norm"] > 0 for row in rows(out, "epochs"))
    policy = load_policy(out)
    assert policy.predict(policy.observation_space.sample()) in action_space


@settings(max_examples=30)
@given(
    nested,
    nested,
    st.sampled_from([{}, {"backend": "torch"}, {"recurrent": "gru", "chunk_steps": 4}]),
)
def test_random_nested_spaces_train_with_every_action_in_its_space(
    tmp_path_factory, observation_space, action_space, options
):
    trains(tmp_path_factory.mktemp("run"), observation_space, action_space, **options)


@given(nested)
def test_a_space_comes_back_from_strict_json_in_the_same_order(space):
    saved = space_to_json(space)
    restored = space_from_json(json.loads(json.dumps(saved, allow_nan=False)))
    assert space_to_json(restored) == saved
    assert spaces.flatten_space(restored) == spaces.flatten_space(space)


@given(nested)
def test_observations_are_encoded_as_gymnasium_flattens_them(space):
    space.seed(0)
    batch = [space.sample(), space.sample()]
    expected = np.array([spaces.flatten(space, obs) for obs in batch], np.float32)
    np.testing.assert_allclose(ObservationCodec(space).encode_each(batch)["vector"], expected)


@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]),
        spaces.Dict({"a": spaces.Dict({"b": spaces.Discrete(2)}), "c": spaces.Box(0, 1, (2, 2))}),
        spaces.MultiBinary([2, 3]),
        spaces.MultiDiscrete([[2, 3], [4, 5]]),
        spaces.Box(-0.1, 0.3, (3,), np.float64),
    ],
    ids=lambda space: type(space).__name__,
)
def test_an_awkward_space_trains_as_observation_and_as_action(space, backend):
    trains("run", space, space, backend=backend)


@pytest.mark.parametrize("frame_stack", [1, 3])
def test_images_beside_vectors_train_with_memory_and_stacked_frames(frame_stack):
    seen = {
        "camera": spaces.Box(0, 255, (3, 8, 10), np.uint8),
        "depth": spaces.Box(0, 1, (8, 8, 1)),
        "state": spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]),
    }
    options = {"frame_stack": frame_stack, "recurrent": "lstm", "chunk_steps": 4}
    trains("run", spaces.Dict(seen), spaces.Discrete(2), normalize_obs=True, **options)


@pytest.mark.parametrize("frame_stack", [1, 2])
def test_an_image_gives_the_same_run_channels_first_and_channels_last(frame_stack):
    weights = []
    for first in False, True:
        env = partial(Spot, channels_first=first)
        trainer = tiny(f"run{first}", env=env, frame_stack=frame_stack, **SHORT)
        trainer.fit()
        weights.append([tensor.tolist() for tensor in trainer.model.state_dict().values()])
    assert weights[0] == weights[1]


def test_stacked_frames_stay_uint8_and_become_channels():
    frames = np.random.default_rng(0).integers(256, size=(4, 9, 8), dtype=np.uint8)
    codec = ObservationCodec(spaces.Box(0, 255, (4, 9, 8), np.uint8), frame_stack=4)
    image = codec.encode_each([frames])["image0"]
    assert (image.dtype, codec.row_bytes) == (np.uint8, 4 * 9 * 8)
    np.testing.assert_array_equal(image[0], np.moveaxis(frames, 0, 2))


@pytest.mark.parametrize(
    ("role", "space", "words"),
    [
        ("observation", spaces.Dict({"task": spaces.Text(5)}), r"observation\['task'\].*Text"),
        ("observation", spaces.Sequence(spaces.Discrete(2)), "Sequence"),
        ("observation", spaces.Graph(spaces.Discrete(2), None), "Graph"),
        ("observation", spaces.Discrete(2**40), r"Discrete\(1099511627776\)"),
        ("observation", spaces.Dict({(0, 1): spaces.Discrete(2)}), r"key \(0, 1\)"),
        ("action", spaces.OneOf([spaces.Discrete(2), spaces.Discrete(3)]), "action.*OneOf"),
        ("action", spaces.Box(0, 2**40, (1,), np.int64), "action space Box.*discrete"),
    ],
)
def test_an_unsupported_space_is_refused_by_name_before_a_folder_is_made(
    role, space, words, tmp_path
):
    both = {"observation_space": spaces.Discrete(2), "action_space": spaces.Discrete(2)}
    with pytest.raises(UsageError, match=words):
        tiny("run", env=partial(AnySpaces, **both | {f"{role}_space": space})).fit()
    assert not (tmp_path / "run").exists()


def test_a_gaussian_value_of_one_is_the_bound_and_is_unscaled_without_one():
    box = spaces.Box(np.float32([10, 0, -np.inf]), np.float32([20, np.inf, np.inf]))
    chosen = np.float32([[1, 1, 1], [-0.5, -0.5, -0.5], [3, 3, 3]])
    expected = [[20, 1, 1], [12.5, 0, -0.5], [20, 3, 3]]
    assert ActionCodec(box).decode_batch(chosen).tolist() == expected


def test_a_mask_given_as_a_dict_follows_the_order_of_the_space():
    parts = [("move", spaces.Discrete(3)), ("aim", spaces.Box(0, 1)), ("fire", spaces.Discrete(2))]
    codec = ActionCodec(spaces.Dict(OrderedDict(parts)))
    assert codec.flat_mask({"fire": [0, 1], "move": [1, 0, 0]}).tolist() == [1, 0, 0, 0, 1]
    assert codec.flat_mask({"fire": [0, 1]}).tolist() == [1, 1, 1, 0, 1]
    with pytest.raises(UsageError, match="fier"):
        codec.flat_mask({"fier": [0, 1]})
