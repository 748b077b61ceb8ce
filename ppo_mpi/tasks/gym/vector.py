"""Any Gymnasium vector environment, under each of its autoreset modes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from ppo_mpi.base.encoding import storable_copy
from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.codecs import MASK_KEY, Observations
from ppo_mpi.tasks.gym.group import Ending, EnvGroup, Reset, Seeds, Step
from ppo_mpi.tasks.gym.restore import Unsaved, has_state_dict
from ppo_mpi.tasks.gym.wrappers import all_layers, holds_singles, members_have

# Gymnasium's name, its name before version 1, and Stable-Baselines3's.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_WATCHED_ENDINGS = 16
_DECLARE = "Set metadata['autoreset_mode'] to what it does: NextStep, SameStep or Disabled."


class VectorEnvs(EnvGroup):
    why_not_saved = (
        "its vector environment holds a simulator or workers, and no state_dict saves them"
    )
    # Set where the library's mode is known, and so need not be watched.
    known_mode: AutoresetMode | None = None
    # The environments that spend the next step on a reset.
    _resetting: np.ndarray | None

    @property
    def _env(self) -> Any:
        return self._members[0]

    def step(self, actions: np.ndarray) -> Step:
        if self._spec.is_known:
            return self._step(actions)
        with self._generators[0]:
            return self._step(actions)

    def _step(self, actions: np.ndarray) -> Step:
        self._clock += 1
        try:
            decoded = self.codecs.action.decode_batch(actions)
            step = self._checked_step if self._steps_to_check else self._members[0].step
            batch, reward, terminated, truncated, info = step(decoded)
            idle, done = self._resetting, np.logical_or(terminated, truncated)
            self._resetting = None
            if idle is not None:
                self._autoreset.note_reset_step(reward, done, idle)
                reward, done = np.where(idle, 0.0, reward), done & ~idle
            self.obs = self._observe(batch, info)
            endings = self._lost_lives(info, done, idle) if self._spec.episodic_life else []
            if ended := done.nonzero()[0].tolist():
                self._autoreset.note_ending(info)
                endings += [self._ending(at, terminated[at], info) for at in ended]
                self._next_episodes(done)
            self._checked(self.obs, 0, np.asarray(reward))
        except Exception as error:
            self.obs = self._begin(0, self._discard(0, error, actions)).obs
            failed = [Ending.of_failure(position) for position in range(len(actions))]
            return Step(np.zeros(len(actions)), failed, np.ones(len(actions), bool))
        return Step(reward, endings, idle)

    def resize(self, indices: Sequence[int]) -> int:
        self.close()
        self.indices, self._members = list(indices), [None]
        self.obs = self._begin(0).obs
        return 0

    def call(self, call: Call) -> None:
        super().call(call)
        if self._ask_masks and "mask" in self.obs:  # the call may have changed what is legal
            acting = slice(None) if self._resetting is None else ~self._resetting
            with self._generators[0]:
                self.obs["mask"][acting] = self._masks({})[acting]

    def render(self) -> np.ndarray | None:
        frames = self._env.render()
        return None if frames is None else frames[0]

    def state_dict(self) -> dict[str, Any]:
        with self._generators[0]:
            own = {"env": self._saved(), "resetting": self._resetting, "lives": self._lives}
            if unsaved := self._unsaved.get(0):
                own["unsaved"] = unsaved.state_dict()
                with suppress(Exception):  # the weights must be saved all the same
                    own["members"] = {
                        place: storable_copy(layer.state_dict())
                        for place, layer in self._saving_layers()
                    }
        return super().state_dict() | own

    def _reset(self, position: int, seeds: Seeds) -> Reset:
        self._resetting = None
        self._lives = np.zeros(len(self.indices), np.int64)
        batch, info = self._seeded_reset(seeds)
        return Reset(self._checked(self._observe(batch, info)), batch, info)

    def _seeded_reset(self, seeds: Seeds) -> tuple[Any, Mapping[str, Any]]:
        count, seed = len(self.indices), seeds.of(self.indices[0], self._clock)
        return self._spec.checks.reset(self._member(0, count), seed, (count,))

    def _restore(self, position: int, state: dict[str, Any], obs: Observations) -> str | None:
        for call in self._calls:
            self._send(self._env, call)
        rest = state["unsaved"] if self._unsaved and "members" in state else None
        if state["env"] is not None:
            self._begin(0)
        if rest:
            self._unsaved[0].load_state_dict(rest)
            for place, layer in self._saving_layers():
                layer.load_state_dict(state["members"][place])
        if state["env"] is not None:
            self._load(state["env"])
        elif not rest or Unsaved.has_handles(rest) or hasattr(self._env, "load_state_dict"):
            return self.why_not_saved
        self._resetting, self._lives = state["resetting"], state["lives"]
        return None

    def _saved_rest(self, position: int, state: dict[str, Any]) -> dict[str, Any] | None:
        return state.get("unsaved")

    def _saving_layers(self) -> list[tuple[int, Any]]:
        """The inner layers and members that save their own state, unless the outermost does."""
        layers = [] if has_state_dict(self._env) else list(enumerate(all_layers(self._env)))
        return [(place, layer) for place, layer in reversed(layers) if has_state_dict(layer)]

    def _adopt(self, position: int, env: Any) -> Any:
        super()._adopt(position, env)
        self._autoreset = Autoreset(env, self.known_mode)
        self._ask_masks = getattr(env, "action_masks", None)
        if not self._ask_masks and members_have(env, "action_masks"):
            self._ask_masks = partial(env.unwrapped.call, "action_masks")
        return env

    def _checked_step(self, actions: Any) -> Any:
        self._steps_to_check -= 1
        return self._spec.checks.step(self._env, actions, (len(self.indices),))

    def _next_episodes(self, done: np.ndarray) -> None:
        if self._autoreset.mode == AutoresetMode.DISABLED:
            fresh = self._observe(*self._autoreset.reset(done))
            self._autoreset.note_partial_reset(self.obs, fresh, done)
            for key, array in fresh.items():
                self.obs[key][done] = array[done]
        elif self._autoreset.mode == AutoresetMode.NEXT_STEP:
            self._resetting = done
            if "mask" in self.obs:
                self.obs["mask"][done] = True  # the next action is ignored, but one is drawn

    def _ending(self, position: int, terminated: bool, info: Mapping[str, Any]) -> Ending:
        same_step = self._autoreset.mode == AutoresetMode.SAME_STEP
        final = None
        if self.keeps_every_final or not terminated:
            final = {key: array[position : position + 1].copy() for key, array in self.obs.items()}
            if same_step:
                last = self._autoreset.final_observation(info, position)
                final = self.codecs.observation.encode_each([last])
            final.pop("mask", None)
            self._checked(final, position)
        info = info.get("final_info", info) if same_step else info
        own = {
            key: values[position]
            for key, values in info.items()
            if isinstance(values, np.ndarray) and info.get(f"_{key}", self._lives >= 0)[position]
        }
        return Ending(position, bool(terminated), final, own)

    def _lost_lives(
        self, info: Mapping[str, Any], done: np.ndarray, idle: np.ndarray | None
    ) -> list[Ending]:
        before, self._lives = self._lives, np.array(info.get("lives", self._lives), np.int64)
        lost = (self._lives > 0) & (self._lives < before) & ~done
        self._lives[done] = 0
        lost = lost if idle is None else lost & ~idle
        return [Ending(int(position), True, None, {}, False) for position in lost.nonzero()[0]]

    def _observe(self, batch: Any, info: Mapping[str, Any]) -> Observations:
        obs = self.codecs.observation.encode_batch(batch, len(self.indices))
        if self.codecs.action.logits and (self._ask_masks or MASK_KEY in info):
            obs["mask"] = self._masks(info)
        return obs

    def _masks(self, info: Mapping[str, Any]) -> np.ndarray:
        masks = self._ask_masks() if self._ask_masks else info[MASK_KEY]
        positions = range(len(self.indices))
        return np.array([self.codecs.action.flat_mask(_entry(masks, p)) for p in positions])

    def _send(self, env: Any, call: Call) -> None:
        name, arguments = call[0], storable_copy(call[1])
        if hasattr(env, name):
            getattr(env, name)(*arguments)
        elif hasattr(env.unwrapped, "call"):
            env.unwrapped.call(name, *arguments)
        elif name == "set_wrapper_attr":  # every single environment has it, so auto must not differ
            setattr(env.unwrapped, *arguments)
        else:
            raise UsageError(
                f"call_envs: the vector environment has no method {name!r}. Try --vector sync."
            )

    def _saved(self) -> Any:
        if hasattr(self._env, "load_state_dict"):
            with suppress(Exception):  # the weights must be saved all the same
                return storable_copy(self._env.state_dict())
        return None

    def _load(self, state: Any) -> None:
        self._env.load_state_dict(state)


class BorrowedEnvs(VectorEnvs):
    """A vector environment that the user built. It is handed back open, in its own mode."""

    def _dispose(self, env: Any) -> None:
        if hasattr(self, "_autoreset"):  # unless its mode was refused
            self._autoreset.hand_back()


class Autoreset:
    """How a vector environment begins its next episodes, and whether it does as it declares.

    `mode` is how it is driven: by hand wherever that saves it a step.
    """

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


def _entry(batched: Any, position: int) -> Any:
    """One environment's part of a vector info value, where a dict is batched key by key."""
    if isinstance(batched, Mapping):
        return {key: _entry(part, position) for key, part in batched.items()}
    return batched[position]
