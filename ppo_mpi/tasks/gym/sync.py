"""Step single environments one after another, resetting each within the step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from ppo_mpi.errors import UsageError
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.nets.observations import MASK_KEY, Observations
from ppo_mpi.tasks.gym.checks import EnvChecks, as_float
from ppo_mpi.tasks.gym.group import Ending, EnvError, Seeds, Step, env_error
from ppo_mpi.tasks.gym.restarts import Restarts
from ppo_mpi.tasks.gym.restore import REPLAY_LIMIT, call_env, generator_state, restore, saved_layers

_METHOD = "action_masks"
# The seed, the generator's state (None in a seeded episode), the clock and the number of calls
# made, all as an episode began.
_Origin = tuple[int, Any, int, int]


class SyncEnvs:
    """It records how each episode began and the actions since, from which it can be replayed."""

    keeps_every_final = False

    def __init__(
        self,
        make: Callable[[], Any],
        codecs: Codecs,
        indices: Sequence[int],
        seeds: Seeds,
        episodic_life: bool,
        checks: EnvChecks,
        restarts: Restarts,
    ) -> None:
        self._checks, self._steps_to_check, self._restarts = checks, checks.steps, restarts
        self._make, self._codecs, self._seeds = make, codecs, seeds
        self._encode, self._decode = codecs.observation.encode_each, codecs.action.decode_each
        self._episodic_life = episodic_life
        self._envs: list[Any] = []  # None between a failure and the rebuilding
        self._indices: list[int] = []
        self._lives: list[int] = []
        self._origins: list[_Origin] = []
        self._actions: list[np.ndarray] = []
        # Each episode's actions as last gathered: the state is asked for after every rollout.
        self._gathered: dict[int, tuple[Any, Any]] = {}
        self._calls: list[tuple[int, Call]] = []
        self._clock = 0
        self._mask_source: str | None = None
        self.obs: Observations = {}
        try:
            self.resize(indices)
        except BaseException:
            self.close()
            raise

    def step(self, actions: np.ndarray) -> Step:
        self._actions.append(actions)
        self._clock += 1
        if self._clock % 256 == 0:
            self._forget_old_actions()
        envs = self._first_checked() if self._steps_to_check else self._envs
        observations, rewards, infos, endings = [], [], [], []
        origins, idle = self._origins.copy(), None
        for position, action in enumerate(self._decode(actions)):
            try:
                obs, reward, terminated, truncated, info = envs[position].step(action)
                reward = float(reward) if isinstance(reward, float) else as_float(reward)
                if terminated or truncated:
                    kept = self.keeps_every_final or not terminated
                    final = self._checked_final(obs, position) if kept else None
                    endings.append(Ending(position, bool(terminated), final, dict(info)))
                elif self._episodic_life and self._lost_life(position, info):
                    endings.append(Ending(position, True, None, info, game_over=False))
            except Exception as error:
                obs, info = self._restart(error, position, origins[position])
                reward, idle = 0.0, self._cut(position, endings, idle)
            else:
                if terminated or truncated:
                    obs, info = self._next_episode(position, origins[position])
            observations.append(obs)
            rewards.append(reward)
            infos.append(info)
        while True:
            try:
                self.obs = self._observe(observations, infos, 0, rewards)
                return Step(rewards, endings, idle)
            except EnvError as error:
                at = error.position
                observations[at], infos[at] = self._restart(error, at, origins[at])
                rewards[at], idle = 0.0, self._cut(at, endings, idle)

    def resize(self, indices: Sequence[int]) -> int:
        kept = min(len(self._envs), len(indices))
        for position in range(kept, len(self._envs)):
            self._close(position)
        del self._envs[kept:], self._origins[kept:], self._lives[kept:]
        self._indices = list(indices)
        parts = [{key: array[:kept] for key, array in self.obs.items()}] if kept else []
        for position in range(kept, len(indices)):
            self._envs.append(None)
            self._origins.append((0, None, 0, 0))
            self._lives.append(0)
            parts.append(self._seeded_episode(position)[2])
        self.obs = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        return kept

    def call(self, call: Call) -> None:
        for env in self._envs:
            call_env(env, call)
        self._calls.append((self._clock, call))
        if self._mask_source == _METHOD:  # the call may have changed what is legal
            self.obs["mask"] = self._masks([{}] * len(self._envs), 0)
            if fault := self._codecs.fault_in(self.obs):
                raise env_error(fault, self._indices, self._clock)

    def render(self) -> np.ndarray | None:
        return self._envs[0].render()

    def state_dict(self) -> dict[str, Any]:
        episodes = [
            self._episode(position, self._origins[position]) | {"layers": saved_layers(env)}
            for position, env in enumerate(self._envs)
        ]
        state = {"clock": self._clock, "calls": self._calls, "lives": self._lives, "obs": self.obs}
        return state | {"episodes": episodes, "failures": self._restarts.recent}

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        self._clock, self._calls, self._lives = state["clock"], state["calls"], state["lives"]
        self._restarts.load(state.get("failures", []))
        self.obs = {key: array.copy() for key, array in state["obs"].items()}
        recorded = [e["actions"] for e in state["episodes"] if e["actions"] is not None]
        shape = max(map(len, recorded), default=0), len(self._envs), self._codecs.action.width
        actions = np.zeros(shape, np.float32)
        failures = {}
        for position, episode in enumerate(state["episodes"]):
            self._origins[position] = episode["origin"]
            if episode["actions"] is not None:
                actions[len(actions) - len(episode["actions"]) :, position] = episode["actions"]
            expected = {key: array[position : position + 1] for key, array in self.obs.items()}
            try:
                reason = restore(self._envs[position], episode, self._calls, self._codecs, expected)
                if reason:
                    fresh = self._seeded_reset(position, self._seeds)[2]
            except Exception as error:  # it may be left in any state, so another takes its place
                reason = f"restoring it raised {error!r}"
                with suppress(Exception):
                    self._close(position)
                fresh = self._seeded_episode(position)[2]
            if reason:
                failures[position] = reason
                for key, array in fresh.items():
                    self.obs[key][position] = array[0]
        self._actions = list(actions)
        return failures

    def close(self) -> None:
        for position in reversed(range(len(self._envs))):
            self._close(position)

    def _close(self, position: int) -> None:
        env, self._envs[position] = self._envs[position], None
        if env is not None:
            self._checks.release(env)
            with self._restarts.closing():
                env.close()

    def _first_checked(self) -> list[Any]:
        self._steps_to_check -= 1
        return [SimpleNamespace(step=partial(self._checks.step, self._envs[0])), *self._envs[1:]]

    def _restart(self, error: Exception, position: int, origin: _Origin) -> tuple[Any, Any]:
        """Raise `error`, or rebuild the environment and return what its reset does."""
        return self._seeded_episode(position, self._discard(error, position, origin))[:2]

    def _discard(self, error: Exception, position: int, origin: _Origin) -> int:
        """Raise `error`, or close the environment and return its failures in a row."""
        self._blame(error, position, origin)
        action = self._actions[-1] if self._actions else ()
        failures = self._restarts.admit(error, self._indices[position], self._clock, action)
        with suppress(Exception):
            self._close(position)
        return failures

    def _cut(self, position: int, endings: list[Ending], idle: np.ndarray | None) -> np.ndarray:
        endings[:] = [*(e for e in endings if e.env != position), Ending.of_failure(position)]
        idle = np.zeros(len(self._envs), bool) if idle is None else idle
        idle[position] = True
        return idle

    def _seeded_episode(self, position: int, failures: int = 0) -> tuple[Any, Any, Observations]:
        """Make the environment, and try again for as long as restarts are allowed."""
        while True:
            try:
                return self._seeded_reset(position, self._seeds.after(failures))
            except Exception as error:
                failures = self._discard(error, position, self._origins[position])

    def _seeded_reset(self, position: int, seeds: Seeds) -> tuple[Any, Any, Observations]:
        """The raw observation, the info, and the observation as a batch of one."""
        seed = seeds.of(self._indices[position], self._clock)
        self._origins[position] = seed, None, self._clock, len(self._calls)
        if (env := self._envs[position]) is None:
            self._checks.claim(env := self._make())
            self._envs[position] = env
            for _, call in self._calls:
                call_env(env, call)
        env.action_space.seed(seed)
        env.observation_space.seed(seed + 1)
        obs, info = env.reset(seed=seed) if position else self._checks.reset(env, seed)
        self._lives[position] = info.get("lives", 0)
        if self._codecs.action.logits and env.has_wrapper_attr(_METHOD):
            self._mask_source = _METHOD
        elif self._codecs.action.logits and MASK_KEY in info:
            self._mask_source = MASK_KEY
        return obs, info, self._observe([obs], [info], position)

    def _next_episode(self, position: int, ended: _Origin) -> tuple[Any, dict[str, Any]]:
        env = self._envs[position]
        self._origins[position] = ended[0], generator_state(env), self._clock, len(self._calls)
        try:
            obs, info = env.reset()
        except Exception as error:
            return self._restart(error, position, ended)
        if self._episodic_life:
            self._lives[position] = info.get("lives", 0)
        return obs, info

    def _lost_life(self, position: int, info: Mapping[str, Any]) -> bool:
        before, self._lives[position] = self._lives[position], info.get("lives", 0)
        return 0 < self._lives[position] < before

    def _observe(
        self, observations: list[Any], infos: list[Any], first: int, rewards: Any = ()
    ) -> Observations:
        try:
            obs = self._encode(observations)
        except (ValueError, TypeError, KeyError, IndexError):
            for position, observation in enumerate(observations, first):
                self._encode_one(observation, position)
            raise
        if self._mask_source or (
            MASK_KEY in infos[0] and self._codecs.action.logits and "mask" not in obs
        ):
            obs["mask"] = self._masks(infos, first)
        if fault := self._codecs.fault_in(obs, rewards):
            raise env_error((first + fault[0], fault[1]), self._indices, self._clock)
        return obs

    def _masks(self, infos: list[Any], first: int) -> np.ndarray:
        masks = []
        for position, info in enumerate(infos, first):
            if self._mask_source == _METHOD:
                try:
                    masks.append(self._envs[position].get_wrapper_attr(_METHOD)())
                except Exception as error:
                    what = f"no action mask, as {_METHOD}() raised {error!r},"
                    raise env_error((position, what), self._indices, self._clock) from error
            elif self._mask_source and MASK_KEY in info:
                masks.append(info[MASK_KEY])
            else:
                what = f"info[{MASK_KEY!r}] from only some of its resets and steps"
                raise env_error((position, what), self._indices, self._clock)
        return np.array([self._codecs.action.flat_mask(mask) for mask in masks])

    def _encode_one(self, observation: Any, position: int) -> Observations:
        try:
            return self._encode([observation])
        except (ValueError, TypeError, KeyError, IndexError) as error:
            what = f"an observation that does not fit {self._codecs.observation.space} ({error!r})"
            raise env_error((position, what), self._indices, self._clock) from None

    def _checked_final(self, observation: Any, position: int) -> Observations:
        final = self._encode_one(observation, position)
        final.pop("mask", None)
        if fault := self._codecs.fault_in(final):
            raise env_error((position, fault[1]), self._indices, self._clock)
        return final

    def _episode(self, position: int, origin: _Origin) -> dict[str, Any]:
        length, actions = self._clock - origin[2], None
        if length <= min(REPLAY_LIMIT, len(self._actions)):
            width, (of, known) = self._codecs.action.width, self._gathered.get(position, (0, ()))
            known = known if of is origin else np.zeros((0, width), np.float32)
            new = self._actions[len(self._actions) - length + len(known) :]
            rows = np.array([batch[position] for batch in new], np.float32).reshape(len(new), width)
            actions = np.concatenate([known, rows])
            self._gathered[position] = origin, actions
        return {"index": self._indices[position], "origin": origin, "actions": actions}

    def _forget_old_actions(self) -> None:
        longest = self._clock - min(origin[2] for origin in self._origins)
        del self._actions[: max(0, len(self._actions) - min(longest, REPLAY_LIMIT))]

    def _blame(self, error: Exception, position: int, origin: _Origin) -> None:
        """Attach the episode to the exception, which otherwise reaches the caller as it is."""
        if isinstance(error, UsageError):
            return
        with suppress(AttributeError):
            error.evidence = self._episode(position, origin) | {"calls": self._calls}  # type: ignore[attr-defined]
            if not isinstance(error, EnvError):
                error.add_note(
                    f"In environment {self._indices[position]}, at its step {self._clock}."
                )
