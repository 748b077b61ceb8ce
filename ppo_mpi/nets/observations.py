"""Observations as a flat dict of arrays.

vector    float32 [n, features]   every leaf that is not an image; categories are one-hot
image0…   [n, height, width, channels], still uint8 if the space is
mask      bool [n, logits]        legal actions, if the environment gives them
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mpi.errors import UsageError
from ppo_mpi.nets.spaces import Path, leaves, nest, path_name, pick

Observations = dict[str, np.ndarray]
MASK_KEY = "action_mask"
# A central critic's view joins an agent's own observation under these keys.
CENTRAL_KEY, OWN_KEY = "central_state", "own_observation"
_MIN_IMAGE_SIDE, _MAX_IMAGE_CHANNELS = 8, 32
_MAX_FEATURES = 2**24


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


class ObservationCodec:
    def __init__(
        self,
        space: Space,
        frame_stack: int = 1,
        critic_keys: Sequence[str] = (),
        grids: bool = False,
    ) -> None:
        """With `grids`, a Box that is too small to count as an image is read as one too."""
        self.space, self._frame_stack, self._grids = space, frame_stack, grids
        self.vectors: list[VectorLeaf] = []
        self.images: list[ImageLeaf] = []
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
            ObservationCodec(_without(space, critic_keys), frame_stack, (), grids)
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

    def nested(self, inputs: Mapping[str, Any]) -> Any:
        """A network's inputs, arrays or tensors, in the nesting of their space."""
        found = {image.path: inputs[image.key] for image in self.images}
        for leaf in self.vectors:
            columns = inputs["vector"][..., leaf.columns]
            shape = leaf.space.shape if leaf.shift is None else ()
            found[leaf.path] = columns.reshape(*columns.shape[:-1], *shape) if shape else columns
        return nest(self.input_space, found.__getitem__)

    def field_at(self, key: str, column: int) -> str:
        """The name of the leaf behind a column of an encoded array, for error messages."""
        for leaf in self.vectors if key == "vector" else []:
            if leaf.columns.start <= column < leaf.columns.stop:
                return f"{path_name('observation', leaf.path)}[{column - leaf.columns.start}]"
        return path_name("observation", next(i.path for i in self.images if i.key == key))

    @property
    def has_grids(self) -> bool:
        return self._grids and bool(self.images)

    @property
    def row_bytes(self) -> int:
        images = (np.prod(i.shape) * (1 if i.space.dtype == np.uint8 else 4) for i in self.images)
        return 4 * self.features + int(sum(images))

    def _add(self, path: Path, leaf: Any) -> None:
        if axes := _image_axes(leaf, self._frame_stack, self._grids):
            sides = [leaf.shape[axis - 1] for axis in axes[1:]]
            shape = (sides[0], sides[1], int(np.prod(sides[2:])))
            self.images.append(ImageLeaf(path, leaf, f"image{len(self.images)}", axes, shape))
            return
        width, shift = int(np.prod(leaf.shape)), None
        if isinstance(leaf, (spaces.Discrete, spaces.MultiDiscrete)):
            sizes = np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec)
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
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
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
