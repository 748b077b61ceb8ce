"""An environment's two codecs together, and the checks of what it returns."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mpi.config.options import Config
from ppo_mpi.nets.actions import ActionCodec
from ppo_mpi.nets.observations import ObservationCodec, Observations
from ppo_mpi.nets.spaces import leaves, path_name, pick

# Up to this many, searching the bytes is quicker than any NumPy arithmetic.
_FEW_VALUES = 512
_TOP_BYTE = 3 if sys.byteorder == "little" else 0
# Relative to a bound, what rounding to another float type can add.
_ROUNDING = 1e-5


def parts_of(observation: Any, space: Space) -> Iterator[tuple[str, Any, np.ndarray]]:
    """Each leaf's name, space and values. A part that is absent comes as an array of None."""
    for path, leaf in leaves(space, "observation"):
        try:
            values = np.asarray(pick(observation, path))
        except (KeyError, IndexError, TypeError, ValueError):
            values = np.array(None)
        yield path_name("observation", path), leaf, values


def misfit(name: str, space: Any, values: np.ndarray, batch: tuple[int, ...] = ()) -> str | None:
    """Why the values would be misread, as a clause. `batch` is the shape of their leading axis."""
    if values.dtype.kind not in "buif":
        return f"the policy needs {name} as numbers, from {space}"
    if values.shape != (*batch, *space.shape):
        return f"{name} has shape {values.shape}, but the policy takes {(*batch, *space.shape)}"
    # Pixels scaled to [0, 1] would otherwise turn into a black picture, unnoticed.
    if space.dtype.kind != "f" and values.dtype != space.dtype:
        with np.errstate(invalid="ignore"):
            if (values.astype(space.dtype) != values).any():
                return f"{name} holds values that are not {space.dtype}, as its space {space} is"
    if not isinstance(space, spaces.Box) and is_out_of_bounds(values, space):
        return f"{name} holds a value outside its space {space}: {values.tolist()}"
    return None


def is_out_of_bounds(values: np.ndarray, space: Any) -> bool:
    low: Any
    high: Any
    if isinstance(space, spaces.MultiBinary):
        low, high = 0, 1
    elif isinstance(space, spaces.Box):
        low, high = space.low, space.high
    else:
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        low, high = space.start, space.start + (sizes - 1)
    if not ((values < low).any() or (values > high).any()):
        return False
    slack = _ROUNDING * (1 + abs(values.astype(np.float64))) if space.dtype.kind == "f" else 0
    with np.errstate(invalid="ignore"):
        return bool((values + slack < low).any() or (values - slack > high).any())


@dataclass(frozen=True)
class Codecs:
    observation: ObservationCodec
    action: ActionCodec

    @classmethod
    def of(cls, observation_space: Space, action_space: Space, config: Config) -> "Codecs":
        seen = ObservationCodec(observation_space, config.frame_stack, config.critic_keys)
        if config.small_images and not seen.images:
            seen = ObservationCodec(observation_space, config.frame_stack, config.critic_keys, True)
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
