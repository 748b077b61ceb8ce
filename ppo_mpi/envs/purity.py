"""Notice an environment that draws from a global generator, which all shards of a rank share."""

import random
import sys
from typing import Any

import numpy as np

WARNING = (
    "The environment draws from the global generator of {}, so results depend on the rank count "
    "and a resume is not exact. Draw from self.np_random instead."
)


def global_generators() -> dict[str, Any]:
    numpy_state: Any = np.random.get_state(legacy=False)
    states = {"random": random.getstate(), "numpy.random": _flattened(numpy_state)}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def generators_used_since(before: dict[str, Any]) -> list[str]:
    return [name for name, state in global_generators().items() if before.get(name, state) != state]


def _flattened(state: Any) -> Any:
    if isinstance(state, dict):
        return [_flattened(value) for value in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state
