"""The interface of one shard's environments, and the checks that all adapters share."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppo_mpi.errors import TrainingError
from ppo_mpi.functional.streams import derived_seed
from ppo_mpi.spaces.actions import ActionCodec
from ppo_mpi.spaces.observations import ObservationCodec, Observations

# A method name and its arguments, from `Trainer.call_envs`.
Call = tuple[str, tuple[Any, ...]]
# Up to this many, searching the bytes is quicker than any NumPy arithmetic.
_FEW_VALUES = 512
_TOP_BYTE = 3 if sys.byteorder == "little" else 0


class Ending(NamedTuple):
    env: int  # position in the group
    terminated: bool
    # The last observation, as a batch of one, if the episode was truncated and so bootstraps.
    final: Observations | None
    info: Mapping[str, Any]
    # False for a lost life: learning treats it as an end, but the reported game goes on.
    game_over: bool = True


class Step(NamedTuple):
    reward: Any
    endings: list[Ending]
    # Environments that spent this step on their reset, where the library cannot avoid that.
    idle: np.ndarray | None = None


class EnvGroup(Protocol):
    # What the policy acts on next: after an ending, the new episode's first observation.
    obs: Observations

    def step(self, actions: np.ndarray) -> Step:
        """The group may keep `actions`, so the caller must not reuse the array."""

    def resize(self, indices: Sequence[int]) -> int:
        """Grow or shrink at the end. Returns how many environments kept their episodes."""

    def call(self, call: Call) -> None: ...

    def render(self) -> np.ndarray | None:
        """The first environment's picture."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        """Returns the positions that begin a new episode instead, each with the reason."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Seeds:
    """Seeds by global index. `generation` counts how often the run was re-sharded."""

    seed: int
    purpose: str = "env"
    generation: int = 0

    def of(self, index: int, clock: int = 0) -> int:
        return derived_seed(self.seed, self.purpose, self.generation, index, clock)


class EnvError(TrainingError):
    """An environment returned something that cannot be trained on."""

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position


@dataclass(frozen=True)
class Codecs:
    observation: ObservationCodec
    action: ActionCodec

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


def env_error(fault: tuple[int, str], indices: Sequence[int], clock: int) -> EnvError:
    position, what = fault
    return EnvError(
        f"Environment {indices[position]} returned {what} at its step {clock}. "
        "Fix the environment, or wrap it to replace such values.",
        position,
    )
