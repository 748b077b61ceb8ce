"""How a vector environment begins its next episodes, and whether it does as it declares."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.observations import MASK_KEY, Observations
from ppo_mpi.tasks.gym.layers import holds_singles

# Gymnasium's name, its name before version 1, and Stable-Baselines3's.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_WATCHED_ENDINGS = 16
_DECLARE = "Set metadata['autoreset_mode'] to what it does: NextStep, SameStep or Disabled."


class Autoreset:
    """`mode` is how the environment is driven: by hand wherever that saves it a step."""

    def __init__(self, env: Any, known: AutoresetMode | None) -> None:
        self._env = env
        self._declared = known or _declared_mode(env)
        self.mode = self._declared or AutoresetMode.NEXT_STEP
        if not self._declared:
            log.warning(
                "The vector environment declares no autoreset_mode, so NextStep is assumed unless "
                "its info has final_obs. If it resets within the step, the first step of each "
                f"episode is lost. {_DECLARE}"
            )
        self._to_watch = 0 if known or holds_singles(env.unwrapped) else _WATCHED_ENDINGS
        # Without shared memory, a worker that is reset by hand resets again at its next step.
        self._steps_workers = False
        if isinstance(env, SyncVectorEnv):
            # Its own same-step reset overwrites a last observation whose array is reused.
            self.mode = env.autoreset_mode = AutoresetMode.DISABLED
        elif self.mode == AutoresetMode.NEXT_STEP and isinstance(env, AsyncVectorEnv):
            self._steps_workers = not env.shared_memory
            # A subclass may change observations, which going to the workers would bypass.
            if env.shared_memory or type(env) is AsyncVectorEnv:
                self.mode = AutoresetMode.DISABLED

    def hand_back(self) -> None:
        if isinstance(self._env, SyncVectorEnv) and self._declared:
            self._env.autoreset_mode = self._declared

    def reset(self, done: np.ndarray) -> tuple[Any, Mapping[str, Any]]:
        """A batch and its info, in which only the rows of `done` count."""
        if self._steps_workers:
            return _step_ended_workers(self._env, done.nonzero()[0].tolist())
        return self._env.reset(options={"reset_mask": done.copy()})

    def final_observation(self, info: Mapping[str, Any], position: int) -> Any:
        found = next((info[key][position] for key in _FINAL_KEYS if key in info), None)
        if found is None:
            raise UsageError(
                "The vector environment resets within the step, so it must give each episode's "
                "last observation, as info['final_obs'][i]. A Stable-Baselines3 VecEnv gives it "
                "as infos[i]['terminal_observation']."
            )
        return found

    def note_ending(self, info: Mapping[str, Any]) -> None:
        if not self._to_watch:
            return
        self._to_watch -= 1
        has_final = any(key in info for key in _FINAL_KEYS)
        if has_final and self.mode == AutoresetMode.NEXT_STEP:
            self.mode = AutoresetMode.SAME_STEP
            self._doubt("gives final observations in its info, so it is read as SameStep")
        elif not has_final and self._declared == AutoresetMode.SAME_STEP:
            self._doubt("ends episodes with no info['final_obs'], so it may reset a step later")

    def note_reset_step(self, reward: Any, done: np.ndarray, idle: np.ndarray) -> None:
        if self._to_watch and (done[idle].any() or np.asarray(reward)[idle].any()):
            self._doubt("gives a reward or an ending in the step after an end, which is dropped")

    def note_partial_reset(self, old: Observations, new: Observations, done: np.ndarray) -> None:
        if self._to_watch and any(
            not np.array_equal(old[key][~done], new[key][~done]) for key in new if key != "mask"
        ):
            self._doubt("changes the other environments on reset(options={'reset_mask': ...})")

    def _doubt(self, what: str) -> None:
        if self._declared:  # otherwise the first warning has said it
            log.warning(
                f"The vector environment declares the autoreset_mode {self._declared.value}, but "
                f"it {what}. {_DECLARE}"
            )


def _declared_mode(env: Any) -> AutoresetMode | None:
    # Gymnasium's own vector classes share one metadata dict, so the attribute comes first.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode) if mode else None
    except ValueError:
        raise UsageError(
            f"The vector environment's autoreset_mode is {mode!r}. {_DECLARE}"
        ) from None


def _step_ended_workers(env: Any, ended: list[int]) -> tuple[Any, Mapping[str, Any]]:
    """Send the step that resets them to those workers alone."""
    for position in ended:
        env.parent_pipes[position].send(("step", None))
    replies = {position: env.parent_pipes[position].recv() for position in ended}
    if not all(succeeded for _, succeeded in replies.values()):
        _, kind, message, _ = env.error_queue.get()
        raise RuntimeError(f"An environment's reset raised {kind.__name__}: {message}")
    steps = [replies.get(position, replies[ended[0]])[0] for position in range(env.num_envs)]
    space = env.single_observation_space
    empty: Any = create_empty_array(space, len(steps))
    batch = concatenate(space, [step[0] for step in steps], empty)
    masks = [step[4][MASK_KEY] for step in steps if MASK_KEY in step[4]]
    return batch, {MASK_KEY: masks} if masks else {}
