"""How a vector environment begins its next episodes: as it declares, or as it is seen to."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from ppo_mpi.base.streams import stream
from ppo_mpi.base.trees import on_host
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.codecs import MASK_KEY, Codecs
from ppo_mpi.tasks.gym.wrappers import action_masks_of, holds_singles

# Gymnasium's name, its name before version 1, and Stable-Baselines3's.
FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
DECLARE = "Set metadata['autoreset_mode'] to what it does: NextStep, SameStep or Disabled."
# To find the mode: the resets that show how episodes begin, and the endings or steps to wait for.
_RESETS, _ENDINGS, _STEPS = 16, 8, 2048
# While they fit either mode, it waits for this many endings.
_MOST_ENDINGS = 64


class Autoreset:
    """`mode` is how the environment is driven: by hand wherever that saves it a step."""

    def __init__(self, env: Any, found: AutoresetMode | None) -> None:
        self._env, self._own = env, found or declared_mode(env)
        self.mode = self._own or AutoresetMode.NEXT_STEP
        # Whether a reward or an ending in a step that should be a reset casts doubt on the mode.
        self.is_watched = not (found or holds_singles(env.unwrapped))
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
        if isinstance(self._env, SyncVectorEnv) and self._own:
            self._env.autoreset_mode = self._own

    def reset(self, done: np.ndarray) -> tuple[Any, Mapping[str, Any]]:
        """A batch and its info, in which only the rows of `done` count."""
        if self._steps_workers:
            return _step_ended_workers(self._env, done.nonzero()[0].tolist())
        return on_host(self._env.reset(options={"reset_mask": done.copy()}))


def declared_mode(env: Any) -> AutoresetMode | None:
    # Gymnasium's own vector classes share one metadata dict, so the attribute comes first.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode) if mode else None
    except ValueError:
        raise UsageError(
            f"The vector environment's autoreset_mode is {mode!r}. {DECLARE}"
        ) from None


def observed_mode(env: Any, codecs: Codecs, checks: Any) -> AutoresetMode | None:
    """Play at random, and look at each ending and the step after it. None if no episode ends."""
    count, rng = env.num_envs, stream(0, "autoreset")

    def rows(batch: Any) -> np.ndarray:
        obs = codecs.observation.encode_batch(batch, count)
        return np.hstack([array.reshape(count, -1) for array in obs.values()], dtype=np.float32)

    batch, info = on_host(checks.reset(env, 0, (count,)))
    starts = rows(batch)
    for seed in range(_RESETS):
        batch, info = on_host(env.reset(seed=seed * count))
        starts = np.vstack([starts, rows(batch)])
    low, high = starts.min(0), starts.max(0)

    def could_begin(batch: Any) -> np.ndarray:
        return (abs(rows(batch) - (low + high) / 2) <= high - low + 1e-6 * abs(high)).all(axis=1)

    ask_masks, seen = action_masks_of(env), []
    ended, began, ends = np.zeros(count, bool), could_begin(batch), [[0] for _ in range(count)]
    last, moved, distances = rows(batch), np.zeros(count), []
    for step in range(1, _STEPS):
        obs = codecs.observation.encode_batch(batch, count)
        masks = codecs.action.batch_masks(ask_masks() if ask_masks else info.get(MASK_KEY), count)
        actions = codecs.action.random_rows(rng, count, obs.get("mask") if masks is None else masks)
        batch, reward, *flags, info = checks.step(
            env, codecs.action.decode_batch(actions), (count,)
        )
        done, begins = np.logical_or(*flags), could_begin(batch)
        if done.any() and any(key in info for key in FINAL_KEYS):
            return AutoresetMode.SAME_STEP
        seen += np.stack([began, begins, np.not_equal(reward, 0), done], 1)[ended].tolist()
        moves, to_start = (abs(to - last).sum(1) for to in (rows(batch), rng.choice(starts)))
        distances += np.stack([moved, moves, to_start], 1)[ended].tolist()
        for position in done.nonzero()[0]:
            ends[position].append(step)
        is_enough = len(seen) >= _ENDINGS * count and ended.any()
        if is_enough and (len(seen) >= _MOST_ENDINGS or _verdict(seen, ends)):
            break
        ended, began, last, moved = done, begins, rows(batch), moves
    return (_verdict(seen, ends) or _mode_by_jump(distances)) if seen else None


def _mode_by_jump(distances: list[list[float]]) -> AutoresetMode:
    """Where episodes begin anywhere, a reset still shows as a jump of the observation."""
    # From an ending's observation: to the one before, to the one after, and to any first one.
    before, after, to_start = np.mean(distances, axis=0)
    has_jumped = len(distances) >= _ENDINGS and 0 < 2 * after < min(before, to_start)
    return AutoresetMode.SAME_STEP if has_jumped else AutoresetMode.NEXT_STEP


def _verdict(seen: list[list[bool]], steps_of_ends: list[list[int]]) -> AutoresetMode | None:
    """None if what was seen fits both NextStep and SameStep."""
    lengths = [np.diff(own) for own in steps_of_ends]
    # Of the endings: those whose observation could begin an episode, those whose next one could,
    # those whose next step pays, and those whose next step ends again.
    at_end, after, pays, ends = np.mean(seen, axis=0)
    if after - at_end > 0.5 and not ends:
        return AutoresetMode.NEXT_STEP
    if ends == 1 and any(own[0] > 1 for own in lengths if len(own)):
        return AutoresetMode.DISABLED
    # A step that is spent on a reset would make every episode but the first seem longer.
    are_regular = all(len(own) > 1 and len(set(own)) == 1 for own in lengths)
    is_same_step = at_end - after > 0.5 or pays or ends or are_regular
    return AutoresetMode.SAME_STEP if is_same_step else None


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
