"""Any Gymnasium vector environment, under each of its autoreset modes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ppo_mpi.base.encoding import storable_copy
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.nets.observations import MASK_KEY, Observations
from ppo_mpi.tasks.gym.autoreset import Autoreset
from ppo_mpi.tasks.gym.checks import EnvChecks
from ppo_mpi.tasks.gym.group import Ending, Seeds, Step, env_error
from ppo_mpi.tasks.gym.layers import members_have
from ppo_mpi.tasks.gym.restarts import Restarts


class VectorEnvs:
    why_not_saved = "its vector environment has no state_dict of arrays and plain values"
    keeps_every_final = False

    def __init__(
        self,
        make: Callable[[Any], Any],
        codecs: Codecs,
        indices: Sequence[int],
        seeds: Seeds,
        episodic_life: bool,
        checks: EnvChecks,
        restarts: Restarts,
    ) -> None:
        self._checks, self._steps_to_check, self._restarts = checks, checks.steps, restarts
        self._make, self._codecs, self._seeds = make, codecs, seeds
        self._episodic_life = episodic_life
        self._env: Any = None
        self._calls: list[Call] = []
        self._clock = 0
        self._resetting: np.ndarray | None = None
        try:
            self._start(indices)
        except BaseException:
            self.close()
            raise

    def step(self, actions: np.ndarray) -> Step:
        self._clock += 1
        try:
            decoded = self._codecs.action.decode_batch(actions)
            batch, reward, terminated, truncated, info = (
                self._checked_step(decoded) if self._steps_to_check else self._env.step(decoded)
            )
            idle, done = self._resetting, np.logical_or(terminated, truncated)
            self._resetting = None
            if idle is not None:
                self._autoreset.note_reset_step(reward, done, idle)
                reward, done = np.where(idle, 0.0, reward), done & ~idle
            self.obs = self._observe(batch, info)
            endings = self._lost_lives(info, done, idle) if self._episodic_life else []
            if ended := done.nonzero()[0].tolist():
                self._autoreset.note_ending(info)
                endings += [self._ending(at, terminated[at], info) for at in ended]
                self._reset(done)
            if fault := self._codecs.fault_in(self.obs, np.asarray(reward)):
                raise env_error(fault, self._indices, self._clock)
        except Exception as error:
            self._start(self._indices, self._discard(error, actions))
            failed = [Ending.of_failure(position) for position in range(len(actions))]
            return Step(np.zeros(len(actions)), failed, np.ones(len(actions), bool))
        return Step(reward, endings, idle)

    def resize(self, indices: Sequence[int]) -> int:
        self.close()
        self._start(indices)
        return 0

    def call(self, call: Call) -> None:
        self._send(call)
        self._calls.append(call)
        if self._ask_masks and "mask" in self.obs:  # the call may have changed what is legal
            acting = slice(None) if self._resetting is None else ~self._resetting
            self.obs["mask"][acting] = self._masks({})[acting]

    def render(self) -> np.ndarray | None:
        frames = self._env.render()
        return None if frames is None else frames[0]

    def state_dict(self) -> dict[str, Any]:
        state = {"clock": self._clock, "calls": self._calls, "obs": self.obs, "env": self._saved()}
        state["failures"] = self._restarts.recent
        return state | {"resetting": self._resetting, "lives": self._lives}

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        self._clock, self._calls = state["clock"], state["calls"]
        self._restarts.load(state.get("failures", []))
        for call in self._calls:
            self._send(call)
        self._start(self._indices)
        if state["env"] is None:
            return dict.fromkeys(range(len(self._indices)), self.why_not_saved)
        try:
            self._load(state["env"])
        except Exception as error:  # it may be left in any state, so another takes its place
            with suppress(Exception):
                self.close()
            self._start(self._indices)
            return dict.fromkeys(range(len(self._indices)), f"restoring it raised {error!r}")
        self.obs, self._resetting, self._lives = state["obs"], state["resetting"], state["lives"]
        return {}

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            self._checks.release(env)
            with self._restarts.closing():
                self._close(env)

    def _close(self, env: Any) -> None:
        env.close()

    def _checked_step(self, actions: Any) -> Any:
        self._steps_to_check -= 1
        return self._checks.step(self._env, actions, (len(self._indices),))

    def _discard(self, error: Exception, actions: Any = ()) -> int:
        """Raise `error`, or close the environment and return its failures in a row."""
        failures = self._restarts.admit(error, self._indices[0], self._clock, actions)
        with suppress(Exception):
            self.close()
        return failures

    def _start(self, indices: Sequence[int], failures: int = 0) -> None:
        """Begin seeded episodes, and try again for as long as restarts are allowed."""
        self._indices = list(indices)
        self._resetting = None
        self._lives = np.zeros(len(indices), np.int64)
        while True:
            try:
                self.obs = self._observe(*self._open(self._seeds.after(failures)))
                if fault := self._codecs.fault_in(self.obs):
                    raise env_error(fault, self._indices, self._clock)
                return
            except Exception as error:
                failures = self._discard(error)

    def _open(self, seeds: Seeds) -> tuple[Any, Mapping[str, Any]]:
        """Make the environment if there is none, and return what its seeded reset does."""
        count = len(self._indices)
        if self._env is None:
            self._adopt(self._make(count))
        return self._checks.reset(self._env, seeds.of(self._indices[0], self._clock), (count,))

    def _adopt(self, env: Any, known_mode: AutoresetMode | None = None) -> None:
        self._checks.claim(env)
        self._env = env
        self._autoreset = Autoreset(env, known_mode)
        self._ask_masks = getattr(env, "action_masks", None)
        if not self._ask_masks and members_have(env, "action_masks"):
            self._ask_masks = partial(env.unwrapped.call, "action_masks")
        for call in self._calls:
            self._send(call)

    def _reset(self, done: np.ndarray) -> None:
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
                final = self._codecs.observation.encode_each([last])
            final.pop("mask", None)
            if fault := self._codecs.fault_in(final):
                raise env_error((position, fault[1]), self._indices, self._clock)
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
        obs = self._codecs.observation.encode_batch(batch, len(self._indices))
        if self._codecs.action.logits and (self._ask_masks or MASK_KEY in info):
            obs["mask"] = self._masks(info)
        return obs

    def _masks(self, info: Mapping[str, Any]) -> np.ndarray:
        masks = self._ask_masks() if self._ask_masks else info[MASK_KEY]
        positions = range(len(self._indices))
        return np.array([self._codecs.action.flat_mask(_entry(masks, p)) for p in positions])

    def _send(self, call: Call) -> None:
        name, arguments = call[0], storable_copy(call[1])
        if hasattr(self._env, name):
            getattr(self._env, name)(*arguments)
        elif hasattr(self._env.unwrapped, "call"):
            self._env.unwrapped.call(name, *arguments)
        elif name == "set_wrapper_attr":  # every single environment has it, so auto must not differ
            setattr(self._env.unwrapped, *arguments)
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

    def _close(self, env: Any) -> None:
        self._autoreset.hand_back()


def _entry(batched: Any, position: int) -> Any:
    """One environment's part of a vector info value, where a dict is batched key by key."""
    if isinstance(batched, Mapping):
        return {key: _entry(part, position) for key, part in batched.items()}
    return batched[position]
