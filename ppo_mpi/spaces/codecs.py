"""An environment's two codecs, and the check of what it returns."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space

from ppo_mpi.config import Config
from ppo_mpi.spaces.actions import ActionCodec
from ppo_mpi.spaces.observations import ObservationCodec, Observations

# Up to this many, searching the bytes is quicker than any NumPy arithmetic.
_FEW_VALUES = 512
_TOP_BYTE = 3 if sys.byteorder == "little" else 0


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
