"""The plain path: Python's environments, which take over the episodes of compiled ones."""

from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mpi.tasks.compiled.env import load_physics, physics_of
from ppo_mpi.tasks.gym.sync import SyncEnvs

# An environment's own state, and its generator's.
Moment = tuple[dict[str, Any], Any]


def moment_of(env: Any) -> Moment:
    return env.state_dict(), env.np_random.bit_generator.state


def go_to(env: Any, moment: Moment) -> None:
    env.load_state_dict(moment[0])
    env.np_random.bit_generator.state = moment[1]


class Original(gym.Wrapper):
    """Gymnasium's own task, which can load the state of its twin."""

    def state_dict(self) -> dict[str, Any]:
        task: Any = self.unwrapped
        if hasattr(task, "data"):
            return physics_of(task.model, task.data)
        return {"state": np.array(task.state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        task: Any = self.unwrapped
        if hasattr(task, "data"):
            load_physics(task.model, task.data, state)
        else:  # CartPole also remembers that it has fallen
            task.state, task.steps_beyond_terminated = state["state"].copy(), None
        if "elapsed" in state:
            self.set_wrapper_attr("_elapsed_steps", state["elapsed"])


class PlainEnvs(SyncEnvs):
    def take_over(self, state: dict[str, Any]) -> None:
        """From the state of compiled environments, whose calls these have had."""
        self._clock, self._calls, self.obs = state["clock"], list(state["calls"]), state["obs"]
        self._timed_calls = [(0, call) for call in self._calls]
        for env, moment in zip(self._members, state["episodes"], strict=True):
            go_to(env if isinstance(env, Original) else env.unwrapped, moment)
