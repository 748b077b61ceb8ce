"""Any Gymnasium vector environment, under each of its autoreset modes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ppo_mpi.base.encoding import storable_copy
from ppo_mpi.base.trees import on_host
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.infos import Numbers, numbers_in
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.codecs import MASK_KEY, Observations
from ppo_mpi.tasks.gym.autoreset import DECLARE, FINAL_KEYS, Autoreset
from ppo_mpi.tasks.gym.group import Ending, EnvGroup, Reset, Seeds, Step
from ppo_mpi.tasks.gym.physics import HAS_DIVERGED
from ppo_mpi.tasks.gym.restore import Unsaved, has_state_dict
from ppo_mpi.tasks.gym.units import OWN_RETURN
from ppo_mpi.tasks.gym.wrappers import action_masks_of, all_layers, holds_singles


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

    def _step(self, actions: np.ndarray) -> Step:
        self._clock += 1
        try:
            decoded = self.codecs.action.decode_batch(actions)
            step = self._checked_step if self._steps_to_check else self._members[0].step
            result = step(decoded) if self._spec.is_known else on_host(step(decoded))
            batch, reward, terminated, truncated, info = result
            done, before = np.logical_or(terminated, truncated), self.obs
            told = self._step_infos(info, done) if self.info_keys else ()
            if (idle := self._idle(reward, done)) is not None:
                reward, done = np.where(idle, 0.0, reward), done & ~idle
            self.obs = self._observe(batch, info)
            endings = self._lost_lives(info, done, idle) if self._spec.episodic_life else []
            if ended := done.nonzero()[0].tolist():
                if self._autoreset.is_watched and any(key in info for key in FINAL_KEYS):
                    self._autoreset.mode = AutoresetMode.SAME_STEP
                endings += [self._ending(at, terminated[at], info, before) for at in ended]
                self._next_episodes(done)
            for position in (ending.env for ending in endings if HAS_DIVERGED in ending.info):
                self._note_divergence(position)
                idle = np.zeros(len(done), bool) if idle is None else idle
                idle[position], reward[position] = True, 0
            self._checked(self.obs, 0, np.asarray(reward))
        except Exception as error:
            self.obs = self._begin(0, self._discard(0, error, actions)).obs
            failed = [Ending.of_failure(position) for position in range(len(actions))]
            return Step(np.zeros(len(actions)), failed, np.ones(len(actions), bool))
        return Step(reward, endings, idle, told)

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
            own["mode"] = self._autoreset.mode.value, self._autoreset.is_watched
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
        batch, info = on_host(self._seeded_reset(seeds))
        return Reset(self._checked(self._observe(batch, info)), batch, info)

    def _seeded_reset(self, seeds: Seeds) -> tuple[Any, Mapping[str, Any]]:
        count, seed = len(self.indices), seeds.of(self.indices[0], self._clock)
        env = self._member(0, count)
        return self._spec.checks.reset(env, seed, (count,))

    def _restore(self, position: int, state: dict[str, Any], obs: Observations) -> str | None:
        for call in self._calls:
            self._send(self._env, call)
        if "mode" in state and not holds_singles(self._env.unwrapped):
            mode, self._autoreset.is_watched = state["mode"]
            self._autoreset.mode = AutoresetMode(mode)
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
        self._autoreset = Autoreset(env, self.known_mode or self._spec.observed_mode(False))
        self._ask_masks = action_masks_of(env)
        return env

    def _idle(self, reward: Any, done: np.ndarray) -> np.ndarray | None:
        """The environments that have spent this step on a reset."""
        idle, self._resetting, autoreset = self._resetting, None, self._autoreset
        if idle is not None and autoreset.is_watched and np.logical_or(reward, done)[idle].any():
            autoreset.is_watched, seen = False, self._spec.observed_mode(True)
            if seen != AutoresetMode.NEXT_STEP:
                autoreset.mode = seen or AutoresetMode.SAME_STEP
                return None
        return idle

    def _checked_step(self, actions: Any) -> Any:
        self._steps_to_check -= 1
        return self._spec.checks.step(self._env, actions, (len(self.indices),))

    def _next_episodes(self, done: np.ndarray) -> None:
        if self._autoreset.mode == AutoresetMode.DISABLED:
            fresh = self._observe(*self._autoreset.reset(done))
            others = ((self.obs[key][~done], fresh[key][~done]) for key in fresh if key != "mask")
            if not holds_singles(self._env.unwrapped) and not all(
                np.array_equal(*pair) for pair in others
            ):
                raise UsageError(
                    "The vector environment does not reset by itself, and changes its other "
                    f"environments on reset(options={{'reset_mask': ...}}). Honour that. {DECLARE}"
                )
            for key, array in fresh.items():
                self.obs[key][done] = array[done]
        elif self._autoreset.mode == AutoresetMode.NEXT_STEP:
            self._resetting = done
            if "mask" in self.obs:
                self.obs["mask"][done] = True  # the next action is ignored, but one is drawn

    def _ending(
        self, position: int, terminated: bool, info: Mapping[str, Any], before: Observations
    ) -> Ending:
        same_step = self._autoreset.mode == AutoresetMode.SAME_STEP
        tallied = {key: info[key] for key in (OWN_RETURN, f"_{OWN_RETURN}") if key in info}
        last_info = tallied | info.get("final_info", info) if same_step else info
        own = _of_one(last_info, last_info, position)
        if HAS_DIVERGED in own:
            return Ending.of_divergence(position, own)
        if terminated and not self.keeps_every_final:
            return Ending(position, True, None, own)
        # Where the last observation is lost, the one before it is the nearest.
        obs = before if same_step else self.obs
        final = {key: array[position : position + 1].copy() for key, array in obs.items()}
        last = next((info[key][position] for key in FINAL_KEYS if key in info), None)
        if same_step and last is not None:
            final = self.codecs.observation.encode_each([last])
        final.pop("mask", None)
        return Ending(position, bool(terminated), self._checked(final, position), own)

    def _step_infos(self, info: Mapping[str, Any], done: np.ndarray) -> list[tuple[int, Numbers]]:
        """Where an environment resets within the step, `info` itself is that of the reset."""
        each = getattr(self._env, "step_infos", None)
        if each is None:
            batches = (info.get("final_info", info) if ended else info for ended in done.tolist())
            each = [_of_one(batch, self.info_keys, at) for at, batch in enumerate(batches)]
        return [(at, numbers_in(own, self.info_keys)) for at, own in enumerate(each)]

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

    def _masks(self, info: Mapping[str, Any]) -> Any:
        masks = on_host(self._ask_masks()) if self._ask_masks else info[MASK_KEY]
        return self.codecs.action.batch_masks(masks, len(self.indices))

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


def _of_one(info: Mapping[str, Any], keys: Iterable[str], position: int) -> dict[str, Any]:
    """One environment's values. A key with an underscore before it says which have that value."""
    return {
        key: info[key][position]
        for key in keys
        if isinstance(info.get(key), np.ndarray)
        and (f"_{key}" not in info or info[f"_{key}"][position])
    }
