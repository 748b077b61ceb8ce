"""Gymnasium's native vector CartPole, made to reset within the step and to save its state."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_mpi.tasks.gym.vector import VectorEnvs

_ENTRY_POINT = "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv"


def is_native_cartpole(spec: Any) -> bool:
    return spec is not None and spec.vector_entry_point == _ENTRY_POINT


def has_known_attributes(env: Any) -> bool:
    """NativeCartPoles relies on attributes that Gymnasium does not promise to keep."""
    obs, _ = env.reset(seed=0)
    try:
        return bool(
            np.array_equal(env.state.T.astype(obs.dtype), obs)
            and env.steps.shape == env.prev_done.shape == (env.num_envs,)
            and env.low < env.high
        )
    except (AttributeError, TypeError, ValueError):
        return False


class NativeCartPoles(VectorEnvs):
    def resize(self, indices: Sequence[int]) -> int:
        old, kept = self._env, min(len(self._indices), len(indices))
        super().resize(indices)
        self._env.state[:, :kept], self._env.steps[:kept] = old.state[:, :kept], old.steps[:kept]
        self.obs = self._observe(self._env.state.T, {})
        return kept

    def _reset(self, done: np.ndarray) -> None:
        env, ended = self._env, done.nonzero()[0]
        fresh = env.np_random.uniform(env.low, env.high, (len(ended), 4))
        env.state.T[ended] = self.obs["vector"][ended] = fresh
        env.steps[ended] = 0
        env.prev_done.fill(False)

    def _saved(self) -> Any:
        env = self._env
        return {"state": env.state, "steps": env.steps, "rng": env.np_random.bit_generator.state}

    def _load(self, state: Any) -> None:
        self._env.state, self._env.steps = state["state"].copy(), state["steps"].copy()
        self._env.np_random.bit_generator.state = state["rng"]
