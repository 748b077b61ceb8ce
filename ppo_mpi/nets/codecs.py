"""An environment's observations and actions, to and from the arrays that a network works on.

Observations are a flat dict:

    vector    float32 [n, features]   every leaf that is not an image; categories are one-hot
    image0…   [n, height, width, channels], still uint8 if the space is
    mask      bool [n, logits]        legal actions, if the environment gives them

Actions are float32 rows: one index for each categorical choice, then the Gaussian values. A
Gaussian value of ±1 means the bound of its Box. Rows keep the unclipped sample, whose
log-probability is the right one; only the environment sees it clipped, or squashed by tanh.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.spaces import Path, categories, leaves, nest, path_name, pick

Observations = dict[str, np.ndarray]
MASK_KEY = "action_mask"
# A central critic's view joins an agent's own observation under these keys.
CENTRAL_KEY, OWN_KEY = "central_state", "own_observation"
_MIN_IMAGE_SIDE, _MAX_IMAGE_CHANNELS = 8, 32
_MAX_FEATURES = 2**24
_MAX_CHOICES = 2**20
# Wider bounds stand for "unbounded", and scaling to them would make every action huge.
_MAX_SCALED_WIDTH = 1e6
# Up to this many, searching the bytes is quicker than any NumPy arithmetic.
_FEW_VALUES = 512
_TOP_BYTE = 3 if sys.byteorder == "little" else 0


@dataclass(frozen=True)
class VectorLeaf:
    path: Path
    space: Any
    columns: slice
    # For Discrete and MultiDiscrete: add to each value to get its one-hot column in the leaf.
    shift: np.ndarray | None


@dataclass(frozen=True)
class ImageLeaf:
    path: Path
    space: Any
    key: str
    # From a batch in the space's own layout to [n, height, width, (stack,) channels].
    axes: tuple[int, ...]
    shape: tuple[int, int, int]

    @property
    def scale(self) -> float:
        """Maps stored pixels to [0, 1], where the space has a bound."""
        high = float(self.space.high.max())
        return 1 / high if 0 < high < 2**16 else 1.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def planes(self) -> np.ndarray:
        """[channels, height, width]: where each value is, if the image lies flat."""
        places = np.arange(self.size).reshape(1, *self.space.shape)
        return places.transpose(self.axes).reshape(self.shape).transpose(2, 0, 1).copy()

    def columns(self, start: int) -> np.ndarray:
        """The same as [height, width, channels], if it lies from `start`."""
        return np.ascontiguousarray(start + self.planes.transpose(1, 2, 0))


class ObservationCodec:
    def __init__(
        self,
        space: Space,
        frame_stack: int = 1,
        critic_keys: Sequence[str] = (),
        grids: bool = False,
        flat_up_to: float = 0,
    ) -> None:
        """With `grids`, a Box that is too small to count as an image is read as one too.

        An image of `flat_up_to` values or fewer is read as a vector.
        """
        self._flat_up_to = flat_up_to
        self.space, self._frame_stack, self._grids = space, frame_stack, grids
        self.vectors: list[VectorLeaf] = []
        self.images: list[ImageLeaf] = []
        # The images that lie in the vector, by their first column.
        self.flat_images: dict[int, ImageLeaf] = {}
        self.features = 0
        self.has_mask = isinstance(space, spaces.Dict) and MASK_KEY in space.spaces
        # What the network reads: all but the mask, unless there is nothing else.
        self.input_space = space
        if isinstance(space, spaces.Dict) and self.has_mask and len(space) > 1:
            self.input_space = spaces.Dict([item for item in space.items() if item[0] != MASK_KEY])
        mask_space = pick(space, (MASK_KEY,)) if self.has_mask else spaces.Tuple([])
        self._mask_paths = [path for path, _ in leaves(mask_space, "observation", (MASK_KEY,))]
        # The codec of what the policy sees. The critic's own leaves come after all of those.
        self.of_policy = (
            ObservationCodec(_without(space, critic_keys), frame_stack, (), grids, flat_up_to)
            if critic_keys
            else self
        )
        found = leaves(self.input_space, "observation")
        for path, leaf in sorted(
            found, key=lambda item: bool(item[0]) and str(item[0][0]) in critic_keys
        ):
            self._add(path, leaf)
        if self.features > _MAX_FEATURES or not (self.features or self.images):
            raise UsageError(
                f"The observation space {space} has {self.features:,} features, and a policy "
                f"takes from 1 to {_MAX_FEATURES:,}. Wrap the environment to change it."
            )
        self._plain = isinstance(space, spaces.Box) and not self.images

    def encode_each(self, observations: Sequence[Any]) -> Observations:
        """From a list with one observation for each environment."""
        count = len(observations)
        if self._plain:
            return {"vector": np.array(observations, np.float32).reshape(count, self.features)}
        return self._encode(lambda path: np.array([pick(o, path) for o in observations]), count)

    def encode_batch(self, batch: Any, count: int) -> Observations:
        """From a vector environment's observation, whose leaves have a leading axis."""
        if self._plain:
            return {"vector": np.array(batch, np.float32, order="C").reshape(count, self.features)}
        return self._encode(lambda path: np.asarray(pick(batch, path)), count)

    def with_blanks(self, seen: Observations) -> Observations:
        """An encoding of `of_policy`, with zeros for what only the critic sees."""
        count = len(next(iter(seen.values())))
        blanks = {
            i.key: np.zeros((count, *i.shape), np.uint8) for i in self.images if i.key not in seen
        }
        if missing := self.features - self.of_policy.features:
            vector = seen.get("vector", np.zeros((count, 0), np.float32))
            blanks["vector"] = np.pad(vector, ((0, 0), (0, missing)))
        return seen | blanks

    def decode(self, encoded: Observations) -> Any:
        """Back to the environment's own form, with a leading axis and without the mask."""
        found = {}
        for image in self.images:
            sides = [image.space.shape[axis - 1] for axis in image.axes[1:]]
            found[image.path] = (
                encoded[image.key].reshape(-1, *sides).transpose(np.argsort(image.axes))
            )
        for leaf in self.vectors:
            values = encoded["vector"][:, leaf.columns]
            if leaf.shift is not None:
                hot = np.argsort(-values, axis=1, kind="stable")[:, : len(leaf.shift)]
                values = hot - leaf.shift
            dtype = np.float32 if leaf.space.dtype.kind == "f" else leaf.space.dtype
            found[leaf.path] = values.astype(dtype).reshape(len(values), *leaf.space.shape)
        return nest(self.input_space, found.__getitem__)

    def nested(self, inputs: Mapping[str, Any], raw: Mapping[str, Any] | None = None) -> Any:
        """A network's inputs, arrays or tensors, in the nesting of their space.

        From the `raw` observations, an image that lies in the vector comes as any other does.
        """
        found = {image.path: inputs[image.key] for image in self.images}
        for leaf in self.vectors:
            columns = inputs["vector"][..., leaf.columns]
            shape = leaf.space.shape if leaf.shift is None else ()
            found[leaf.path] = columns.reshape(*columns.shape[:-1], *shape) if shape else columns
            if raw and (image := self.flat_images.get(leaf.columns.start)):
                found[leaf.path] = raw["vector"][..., leaf.columns][..., image.planes] * image.scale
        return nest(self.input_space, found.__getitem__)

    def field_at(self, key: str, column: int) -> str:
        """The name of the leaf behind a column of an encoded array, for error messages."""
        for leaf in self.vectors if key == "vector" else []:
            if leaf.columns.start <= column < leaf.columns.stop:
                return f"{path_name('observation', leaf.path)}[{column - leaf.columns.start}]"
        return path_name("observation", next(i.path for i in self.images if i.key == key))

    @property
    def has_images(self) -> bool:
        return bool(self.images or self.flat_images)

    @property
    def has_grids(self) -> bool:
        return self._grids and self.has_images

    @property
    def row_bytes(self) -> int:
        images = (np.prod(i.shape) * (1 if i.space.dtype == np.uint8 else 4) for i in self.images)
        return 4 * self.features + int(sum(images))

    def _add(self, path: Path, leaf: Any) -> None:
        if axes := _image_axes(leaf, self._frame_stack, self._grids):
            sides = [leaf.shape[axis - 1] for axis in axes[1:]]
            shape = (sides[0], sides[1], int(np.prod(sides[2:])))
            image = ImageLeaf(path, leaf, f"image{len(self.images)}", axes, shape)
            if image.size > self._flat_up_to:
                self.images.append(image)
                return
            self.flat_images[self.features] = image
        width, shift = int(np.prod(leaf.shape)), None
        if isinstance(leaf, (spaces.Discrete, spaces.MultiDiscrete)):
            sizes = np.ravel(categories(leaf))
            ends = np.cumsum(sizes, dtype=np.int64)
            width, shift = int(sizes.sum()), ends - sizes.astype(np.int64) - np.ravel(leaf.start)
        self.vectors.append(
            VectorLeaf(path, leaf, slice(self.features, self.features + width), shift)
        )
        self.features += width

    def _encode(self, values_at: Callable[[Path], np.ndarray], count: int) -> Observations:
        encoded: Observations = {}
        if self.features:
            vector = encoded["vector"] = np.zeros((count, self.features), np.float32)
            for leaf in self.vectors:
                values = values_at(leaf.path).reshape(count, int(np.prod(leaf.space.shape)))
                if leaf.shift is None:
                    vector[:, leaf.columns] = values
                else:
                    _set_one_hot(vector[:, leaf.columns], values, leaf)
        for image in self.images:
            pixels = _in_shape(values_at(image.path), count, image).transpose(image.axes)
            dtype = np.uint8 if image.space.dtype == np.uint8 else np.float32
            encoded[image.key] = _interleaved(pixels, dtype).reshape(count, *image.shape)
        if self.has_mask:
            parts = [values_at(p).reshape(count, self._frame_stack, -1) for p in self._mask_paths]
            encoded["mask"] = np.concatenate([part[:, -1] for part in parts], axis=1) != 0
        return encoded


def _without(space: Space, critic_keys: Sequence[str]) -> Space:
    if not isinstance(space, spaces.Dict):
        raise UsageError(f"critic_keys needs a Dict observation, and the space is {space}.")
    names = [str(key) for key in space if key != MASK_KEY]
    for key in critic_keys:
        if key not in names:
            raise UsageError(
                f"critic_keys names {key!r}, but the observation has: {', '.join(names)}. "
                "Choose from those."
            )
    if set(names) <= set(critic_keys):
        raise UsageError("critic_keys leaves the policy nothing to see. Leave a key out of it.")
    if set(names) == {CENTRAL_KEY, OWN_KEY}:
        return space[OWN_KEY]
    return spaces.Dict([item for item in space.items() if str(item[0]) not in critic_keys])


def _in_shape(pixels: np.ndarray, count: int, image: ImageLeaf) -> np.ndarray:
    """Reshaping alone would scramble a picture whose axes come in another order."""
    shape = count, *image.space.shape
    if pixels.shape != shape and list(pixels.squeeze().shape) != [n for n in shape if n != 1]:
        raise ValueError(f"{path_name('observation', image.path)} has shape {pixels.shape[1:]}")
    return pixels.reshape(shape)


def _set_one_hot(columns: np.ndarray, values: np.ndarray, leaf: VectorLeaf) -> None:
    space = leaf.space
    start = np.ravel(space.start).astype(np.int64)
    sizes = np.ravel(categories(space))
    if not ((values >= start) & (values < start + sizes)).all():
        name = path_name("observation", leaf.path)
        raise ValueError(f"{name} holds a value outside its space {space}: {values.tolist()}")
    columns[np.arange(len(values))[:, None], (values + leaf.shift).astype(np.int64)] = 1


def _interleaved(pixels: np.ndarray, dtype: type) -> np.ndarray:
    copy: np.ndarray = np.empty(pixels.shape, dtype)
    if pixels.flags.c_contiguous or pixels.ndim == 3:
        copy[...] = pixels
    else:
        # One plane at a time is several times faster than NumPy's copy along a short last axis.
        for plane in range(pixels.shape[3]):
            copy[:, :, :, plane] = pixels[:, :, :, plane]
    return copy


def _image_axes(leaf: Any, frame_stack: int, grids: bool) -> tuple[int, ...] | None:
    """None unless the leaf is an image: a uint8 Box of 2 to 4 axes, or any Box of 3 or 4, with
    sides of at least 8. Of the two ends, the shorter one holds the channels. A grid's sides may be
    as short as 2, and it often has more channels than cells a side, so a square is taken as its
    sides."""
    if not isinstance(leaf, spaces.Box):
        return None
    shape = leaf.shape
    frame_axes = len(shape) - (frame_stack > 1)
    if len(shape) > 4 or frame_axes < (2 if leaf.dtype == np.uint8 else 3):
        return None
    axes: tuple[int, ...]
    ends_in_channels = len(shape) > 2 and shape[-3] >= shape[-1]
    if grids and len(shape) > 2 and shape[-2] in (shape[-3], shape[-1]):
        ends_in_channels = shape[-3] == shape[-2]
    if len(shape) == 2:
        axes = (0, 1, 2)
    elif len(shape) == 3:
        axes = (0, 1, 2, 3) if ends_in_channels and frame_stack == 1 else (0, 2, 3, 1)
    else:
        axes = (0, 2, 3, 1, 4) if ends_in_channels else (0, 3, 4, 1, 2)
    channels = shape[axes[-1] - 1] if len(shape) > 2 else 1
    smallest_side = min(shape[axes[1] - 1], shape[axes[2] - 1])
    if grids:
        return axes if smallest_side >= 2 else None
    fits = smallest_side >= _MIN_IMAGE_SIDE and channels <= max(_MAX_IMAGE_CHANNELS, frame_stack)
    return axes if fits else None


@dataclass(frozen=True)
class ActionLeaf:
    """The environment's action is `offset + scale × row[columns]`, clipped if it is Gaussian."""

    space: Any
    columns: slice
    offset: np.ndarray
    scale: np.ndarray | None = None
    # Whether the values pass through tanh first.
    squashed: bool = False
    _repeated: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)

    def decode(self, rows: np.ndarray) -> np.ndarray:
        space, values = self.space, rows[:, self.columns]
        if self.scale is None:
            values = (values.astype(np.int64) + self.offset).astype(space.dtype, copy=False)
            return values.reshape(len(rows), *space.shape)
        if self.squashed:
            values = np.tanh(values)
        if not self._is_unscaled:
            values = self.offset + self.scale * values
        low, high = self._bounds(len(rows))
        values = values.astype(space.dtype, copy=False).reshape(low.shape)
        return np.minimum(np.maximum(values, low), high)

    def encode(self, actions: Any) -> np.ndarray:
        """The inverse of `decode`. A value on a bound moves inside it, for tanh to reach."""
        values = np.reshape(np.asarray(actions, np.float64), (-1, len(self.offset))) - self.offset
        if self.scale is not None:
            values /= np.where(self.scale, self.scale, 1)
        return np.arctanh(values.clip(-0.999, 0.999)) if self.squashed else values

    def _bounds(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Repeated for each row, since broadcasting costs more than clipping a few values."""
        if not (bounds := self._repeated.get(count)):
            low, high = (np.repeat(x[None], count, 0) for x in (self.space.low, self.space.high))
            self._repeated.clear()
            self._repeated[count] = bounds = low, high
        return bounds

    @cached_property
    def _is_unscaled(self) -> bool:
        return bool(np.all(self.scale == 1) and not self.offset.any())


class ActionCodec:
    def __init__(self, space: Space, distribution: object = "gaussian") -> None:
        self.space, self.squashed = space, distribution == "tanh"
        self.sizes: list[int] = []
        self.leaves: dict[Path, ActionLeaf] = {}
        found = list(leaves(space, "action"))
        gaussian = [(path, leaf) for path, leaf in found if _is_gaussian(leaf)]
        for path, leaf in found:
            if not _is_gaussian(leaf):
                sizes, start = _choices(path, leaf)
                columns = slice(len(self.sizes), len(self.sizes) + len(sizes))
                self.leaves[path] = ActionLeaf(leaf, columns, start)
                self.sizes += sizes
        self.width = len(self.sizes)
        for path, leaf in gaussian:
            columns = slice(self.width, self.width + leaf.low.size)
            self.leaves[path] = ActionLeaf(leaf, columns, *_centre_and_radius(leaf), self.squashed)
            self.width = columns.stop
        self.logits, self.continuous = sum(self.sizes), self.width - len(self.sizes)
        self.outputs = self.logits + self.continuous
        if self.width == 0:
            raise UsageError(f"The action space {space} is empty. Give it at least one action.")
        if distribution != "gaussian":
            _check_continuous(space, gaussian, distribution)
        # Whether the environment sees Gaussian values clipped to ±1.
        self.is_clipped = distribution == "gaussian" and bool(gaussian)
        self.is_clipped &= all(_is_bounded(box) for _, box in gaussian)
        self._only = self.leaves.get(())
        self._plain = isinstance(space, spaces.Discrete) and space.start == 0

    def decode_batch(self, rows: np.ndarray) -> Any:
        """For a vector environment."""
        if self._plain:
            return rows[:, 0].astype(self.space.dtype)
        return nest(self.space, lambda path: self.leaves[path].decode(rows))

    def encode_batch(self, actions: Any) -> np.ndarray:
        """Rows from a batch of the environment's own actions."""
        parts = [leaf.encode(pick(actions, path)) for path, leaf in self.leaves.items()]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def decode_each(self, rows: np.ndarray) -> Any:
        """A sequence with one action for each row."""
        if self._plain:
            return list(map(_scalar_maker(self.space.dtype), rows.ravel().tolist()))
        if self._only and self._only.space.shape:
            return self._only.decode(rows)
        batches = {path: leaf.decode(rows) for path, leaf in self.leaves.items()}

        def action(path: Path, row: int) -> Any:
            is_scalar = isinstance(self.leaves[path].space, spaces.Discrete)
            return batches[path][row] if is_scalar else batches[path][row, ...]

        return [nest(self.space, lambda p: action(p, row)) for row in range(len(rows))]  # noqa: B023

    def noise(self, rng: np.random.Generator, steps: int, envs: int) -> np.ndarray:
        """[steps, envs, width]: uniform for each choice, and normal for each Gaussian value."""
        uniform = rng.random((steps, envs, len(self.sizes)), dtype=np.float32)
        normal = rng.standard_normal((steps, envs, self.continuous), dtype=np.float32)
        # Kept off 1, where rounding could pass the last legal choice.
        return np.concatenate([uniform * np.float32(0.999999), normal], axis=2)

    def flat_mask(self, mask: Any) -> np.ndarray:
        """One environment's mask: flat already, or nested like the space. None allows all."""
        return _flat_mask(mask, self.space)

    def batch_masks(self, masks: Any, count: int) -> np.ndarray | None:
        """From a vector environment's, in which a dict is batched key by key."""
        if masks is None or not self.logits:
            return None
        return np.array([self.flat_mask(_entry(masks, row)) for row in range(count)])

    def random_rows(self, rng: np.random.Generator, count: int, masks: Any) -> np.ndarray:
        """Uniform over the legal choices, and between the bounds."""
        rows = rng.uniform(-1, 1, (count, self.width)).astype(np.float32)
        scores = (1 + rng.random((count, self.logits))) * (1 if masks is None else masks)
        for column, (size, end) in enumerate(zip(self.sizes, np.cumsum(self.sizes), strict=True)):
            rows[:, column] = scores[:, end - size : end].argmax(axis=1)
        return rows

    def without_legal_action(self, mask: np.ndarray) -> np.ndarray:
        """bool [n]: the rows in which some choice has no legal value."""
        if mask.shape[1] != self.logits or not self.logits:
            raise UsageError(
                f"The action mask has {mask.shape[1]} entries, but the action space {self.space} "
                f"has {self.logits} discrete values. Give one entry for each value of each choice."
            )
        starts = np.cumsum([0, *self.sizes[:-1]])
        return np.logical_not(np.logical_or.reduceat(mask, starts, axis=1).all(axis=1))


@cache
def _scalar_maker(dtype: Any) -> Callable[[float], Any]:
    """Looking a NumPy scalar up is several times quicker than making it."""
    return lru_cache(maxsize=4096)(dtype.type)


def _entry(batched: Any, row: int) -> Any:
    if isinstance(batched, Mapping):
        return {key: _entry(part, row) for key, part in batched.items()}
    return batched[row]


def _flat_mask(mask: Any, space: Any) -> np.ndarray:
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        # Gymnasium's vector environments add a key with an underscore beside each real one.
        if any(key not in space.spaces and not str(key).startswith("_") for key in mask):
            raise UsageError(f"The action mask has the keys {list(mask)}. Use those of {space}.")
        # In the order of the space, which sorts its keys, and not in that of the mask.
        return np.concatenate([_flat_mask(mask.get(key), part) for key, part in space.items()])
    if mask is None:
        discrete = (item for item in leaves(space, "action") if not _is_gaussian(item[1]))
        return np.ones(sum(sum(_choices(*item)[0]) for item in discrete), bool)
    if isinstance(mask, (tuple, list)) and mask and not np.isscalar(mask[0]):
        is_nested = isinstance(space, spaces.Tuple) and len(mask) == len(space)
        parts = space if is_nested else [None] * len(mask)
        return np.concatenate(list(map(_flat_mask, mask, parts)))
    return np.ravel(mask) != 0


def _is_gaussian(leaf: Any) -> bool:
    return isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f"


def _is_bounded(box: spaces.Box) -> bool:
    return bool((box.high.astype(np.float64) - box.low < _MAX_SCALED_WIDTH).all())


def _check_continuous(space: Space, boxes: list[tuple[Path, Any]], distribution: object) -> None:
    if not boxes:
        raise UsageError(
            f"distribution is for continuous actions, and {space} has none. Leave it out."
        )
    for path, box in boxes if distribution in ("tanh", "beta") else ():
        if not _is_bounded(box):
            raise UsageError(
                f"distribution={distribution} needs bounded actions, and the "
                f"{path_name('action', path)} space is {box}. Give it bounds, or use gaussian."
            )


def _choices(path: Path, leaf: Any) -> tuple[list[int], np.ndarray]:
    if isinstance(leaf, spaces.MultiBinary):
        sizes, start = np.full(leaf.shape, 2), np.zeros(leaf.shape)
    elif isinstance(leaf, spaces.Box):
        sizes, start = leaf.high.astype(np.float64) - leaf.low + 1, leaf.low
    else:
        sizes, start = categories(leaf), leaf.start
    if np.sum(sizes, dtype=np.float64) > _MAX_CHOICES:
        raise UsageError(
            f"The {path_name('action', path)} space {leaf} has more than {_MAX_CHOICES:,} discrete "
            "values. Make it a float Box, or split it into smaller choices."
        )
    return [int(size) for size in np.ravel(sizes)], np.ravel(start).astype(np.int64)


def _centre_and_radius(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    low, high = (np.ravel(bound).astype(np.float64) / 2 for bound in (box.low, box.high))
    bounded = high - low < _MAX_SCALED_WIDTH / 2
    nearest_to_zero = 2 * np.clip(0, low, high)
    low, high = np.where(bounded, low, 0), np.where(bounded, high, 0)
    centre = np.where(bounded, low + high, nearest_to_zero)
    dtype = np.promote_types(box.dtype, np.float32)
    return centre.astype(dtype), np.where(bounded, high - low, 1).astype(dtype)


@dataclass(frozen=True)
class Codecs:
    observation: ObservationCodec
    action: ActionCodec

    @classmethod
    def of(cls, observation_space: Space, action_space: Space, config: Config) -> "Codecs":
        read = observation_space, config.frame_stack, config.critic_keys
        flat_up_to = math.inf if config.encoder == "small" else config.flat_images
        seen = ObservationCodec(*read, flat_up_to=flat_up_to)
        if config.small_images and not seen.has_images:
            seen = ObservationCodec(*read, True, flat_up_to)
        return cls(seen, ActionCodec(action_space, config.distribution))

    @property
    def of_policy(self) -> "Codecs":
        """Without what only the critic sees."""
        return Codecs(self.observation.of_policy, self.action)

    def fault_in(self, obs: Observations, reward: Any = ()) -> tuple[int, str] | None:
        """The position of an environment with a bad reward, observation or mask, and what it is."""
        reward = reward if isinstance(reward, (list, tuple)) else reward.ravel().tolist()
        if not math.isfinite(sum(reward)):
            for position in np.flatnonzero(~np.isfinite(reward)):
                return int(position), f"a reward of {reward[position]}"
        for key, array in obs.items():
            if array.dtype.kind == "f" and _may_not_be_finite(array):
                flat = array.reshape(len(array), -1)
                for position, column in np.argwhere(~np.isfinite(flat)):
                    field = self.observation.field_at(key, column)
                    return int(position), f"{flat[position, column]} in {field}"
        if "mask" in obs:
            for position in np.flatnonzero(self.action.without_legal_action(obs["mask"])):
                return int(position), "an action mask with no legal action"
        return None


def _may_not_be_finite(floats: np.ndarray) -> bool:
    """The cheapest test, since it runs after every step. A huge finite value also sets it off."""
    if floats.size > _FEW_VALUES or floats.itemsize != 4:
        return not math.isfinite(np.vdot(floats, floats))
    # The top byte of a float32 that is NaN or infinite is 7F or FF.
    tops = floats.tobytes()[_TOP_BYTE::4]
    return 0x7F in tops or 0xFF in tops
