"""Step single environments one after another, resetting each within the step."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from ppo_mpi.base.trees import on_host
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.infos import Numbers, numbers_in
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.codecs import MASK_KEY, Observations
from ppo_mpi.tasks.gym.checks import as_float
from ppo_mpi.tasks.gym.group import Ending, EnvError, EnvGroup, GroupSpec, Reset, Seeds, Step
from ppo_mpi.tasks.gym.physics import HAS_DIVERGED
from ppo_mpi.tasks.gym.restore import KEPT_ACTIONS, generator_state, restore, saved_states

_METHOD = "action_masks"
_MISFITS = ValueError, TypeError, KeyError, IndexError, RuntimeError
# The seed, the generator's state (None in a seeded episode), the clock and the number of calls
# made, all as an episode began.
_Origin = tuple[int, Any, int, int]


class SyncEnvs(EnvGroup):
    """It records how each episode began and the actions since, so that it can be re-enacted."""

    def __init__(self, spec: GroupSpec, indices: Sequence[int], seeds: Seeds) -> None:
        self._encode = spec.codecs.observation.encode_each
        self._decode = spec.codecs.action.decode_each
        self._episodic_life = spec.episodic_life
        self._lives: list[int] = []
        self._origins: list[_Origin] = []
        self._actions: list[np.ndarray] = []
        self._timed_calls: list[tuple[int, Call]] = []
        self._mask_source: str | None = None
        super().__init__(spec, indices, seeds)

    def _step(self, actions: np.ndarray) -> Step:
        self._actions.append(actions)
        self._clock += 1
        if self._clock % 256 == 0:
            self._forget_old_actions()
        envs = self._first_checked() if self._steps_to_check else self._members
        observations, rewards, infos, endings = [], [], [], list[Ending]()
        told: list[tuple[int, Numbers]] = []
        origins, idle, is_known = self._origins.copy(), None, self._spec.is_known
        for position, action in enumerate(self._decode(actions)):
            if not is_known:
                self._generators[position].take_over()
            try:
                obs, reward, terminated, truncated, info = envs[position].step(action)
                reward = float(reward) if isinstance(reward, float) else as_float(reward)
                if self.info_keys:
                    told.append((position, numbers_in(info, self.info_keys)))
                if truncated and HAS_DIVERGED in info:
                    reward, idle = 0.0, self._cut(position, endings, idle)
                    endings[-1] = Ending.of_divergence(position, info)
                    self._note_divergence(position)
                elif terminated or truncated:
                    kept = self.keeps_every_final or not terminated
                    final = self._final(obs, position) if kept else None
                    endings.append(Ending(position, bool(terminated), final, dict(info)))
                elif self._episodic_life and self._lost_life(position, info):
                    endings.append(Ending(position, True, None, info, game_over=False))
            except Exception as error:
                _, obs, info = self._restart(position, error, origins[position])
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
                return Step(rewards, endings, idle, told)
            except EnvError as error:
                at = error.position
                _, observations[at], infos[at] = self._restart(at, error, origins[at])
                rewards[at], idle = 0.0, self._cut(at, endings, idle)

    def resize(self, indices: Sequence[int]) -> int:
        count = len(indices)
        self._origins = [*self._origins, *[(0, None, 0, 0)] * count][:count]
        self._lives = [*self._lives, *[0] * count][:count]
        # A new environment's rows are never read, since its episode begins later.
        self._actions = [np.resize(batch, (count, batch.shape[1])) for batch in self._actions]
        return super().resize(indices)

    def call(self, call: Call) -> None:
        super().call(call)
        self._timed_calls.append((self._clock, call))
        if self._mask_source == _METHOD:  # the call may have changed what is legal
            with self._generators[0]:
                self.obs["mask"] = self._masks([{}] * len(self._members), 0)
            self._checked(self.obs)

    def state_dict(self) -> dict[str, Any]:
        episodes = self._episodes()
        for position, episode in enumerate(episodes):
            with nullcontext() if self._spec.is_known else self._generators[position]:
                episode["layers"] = saved_states(self._members[position])
            if unsaved := self._unsaved.get(position):
                episode["unsaved"] = unsaved.state_dict()
        own = {"calls": self._timed_calls, "lives": self._lives, "episodes": episodes}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        self._timed_calls, self._lives = list(state["calls"]), list(state["lives"])
        self._origins = [episode["origin"] for episode in state["episodes"]]
        recorded = [() if e["actions"] is None else e["actions"] for e in state["episodes"]]
        shape = max(map(len, recorded)), len(recorded), self.codecs.action.width
        actions = np.zeros(shape, np.float32)
        for position, own in enumerate(recorded):
            if len(own):
                actions[-len(own) :, position] = own
        self._actions = list(actions)
        return super().load_state_dict(state | {"calls": [call for _, call in state["calls"]]})

    def _reset(self, position: int, seeds: Seeds) -> Reset:
        seed = seeds.of(self.indices[position], self._clock)
        self._origins[position] = seed, None, self._clock, len(self._calls)
        env = self._member(position)
        env.action_space.seed(seed)
        env.observation_space.seed(seed + 1)
        if unsaved := self._unsaved.get(position):
            unsaved.begin()
        obs, info = env.reset(seed=seed) if position else self._spec.checks.reset(env, seed)
        self._lives[position] = info.get("lives", 0)
        if self.codecs.action.logits and env.has_wrapper_attr(_METHOD):
            self._mask_source = _METHOD
        elif self.codecs.action.logits and MASK_KEY in info:
            self._mask_source = MASK_KEY
        return Reset(self._observe([obs], [info], position), obs, info)

    def _reset_early(self, position: int) -> Observations:
        with nullcontext() if self._spec.is_known else self._generators[position]:
            ended = self._origins[position]
            obs, info = self._next_episode(position, ended)
            try:
                return self._observe([obs], [info], position)
            except EnvError as error:
                return self._restart(position, error, ended).obs

    def _restore(self, position: int, state: dict[str, Any], obs: Observations) -> str | None:
        env, episode = self._members[position], state["episodes"][position]
        unsaved = self._unsaved.get(position)
        return restore(env, episode, self._timed_calls, self.codecs, obs, unsaved)

    def _saved_rest(self, position: int, state: dict[str, Any]) -> dict[str, Any] | None:
        return state["episodes"][position].get("unsaved")

    def _discard(self, position: int, error: Exception, actions: Any = ()) -> int:
        """Attach the episode to the exception, which otherwise reaches the caller as it is."""
        if not isinstance(error, UsageError):
            with suppress(AttributeError):
                error.evidence = self._episodes()[position] | {"calls": self._timed_calls}  # type: ignore[attr-defined]
                if not isinstance(error, EnvError):
                    error.add_note(
                        f"In environment {self.indices[position]}, at its step {self._clock}."
                    )
        return super()._discard(position, error, actions)

    def _restart(self, position: int, error: Exception, origin: _Origin) -> Reset:
        """Raise `error`, or rebuild the environment. `origin` is of the episode to blame."""
        self._origins[position] = origin
        return self._begin(position, self._discard(position, error, self._actions[-1]))

    def _cut(self, position: int, endings: list[Ending], idle: np.ndarray | None) -> np.ndarray:
        endings[:] = [*(e for e in endings if e.env != position), Ending.of_failure(position)]
        idle = np.zeros(len(self._members), bool) if idle is None else idle
        idle[position] = True
        return idle

    def _first_checked(self) -> list[Any]:
        self._steps_to_check -= 1
        first, *others = self._members
        return [SimpleNamespace(step=partial(self._spec.checks.step, first)), *others]

    def _next_episode(self, position: int, ended: _Origin) -> tuple[Any, Mapping[str, Any]]:
        env = self._members[position]
        self._origins[position] = ended[0], generator_state(env), self._clock, len(self._calls)
        if unsaved := self._unsaved.get(position):
            unsaved.begin()
        try:
            obs, info = env.reset()
        except Exception as error:
            return self._restart(position, error, ended)[1:]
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
        except _MISFITS:
            for position, observation in enumerate(observations, first):
                self._encode_one(observation, position)
            obs = self._encode(on_host(observations))
        if self._mask_source or (
            MASK_KEY in infos[0] and self.codecs.action.logits and "mask" not in obs
        ):
            obs["mask"] = self._masks(infos, first)
        if fault := self.codecs.fault_in(obs, rewards):  # `_checked`, less a call at every step
            raise self._error(first + fault[0], fault[1])
        return obs

    def _masks(self, infos: list[Any], first: int) -> np.ndarray:
        masks = []
        for position, info in enumerate(infos, first):
            if self._mask_source == _METHOD:
                try:
                    if not self._spec.is_known:
                        self._generators[position].take_over()
                    masks.append(self._members[position].get_wrapper_attr(_METHOD)())
                except Exception as error:
                    what = f"no action mask, as {_METHOD}() raised {error!r},"
                    raise self._error(position, what) from error
            elif self._mask_source and MASK_KEY in info:
                masks.append(info[MASK_KEY])
            else:
                what = f"info[{MASK_KEY!r}] from only some of its resets and steps"
                raise self._error(position, what)
        return np.array([self.codecs.action.flat_mask(mask) for mask in masks])

    def _encode_one(self, observation: Any, position: int) -> Observations:
        try:
            return self._encode([on_host(observation)])
        except _MISFITS as error:
            what = f"an observation that does not fit {self.codecs.observation.space} ({error!r})"
            raise self._error(position, what) from None

    def _final(self, observation: Any, position: int) -> Observations:
        final = self._encode_one(observation, position)
        final.pop("mask", None)
        return self._checked(final, position)

    def _episodes(self) -> list[dict[str, Any]]:
        """How each one began, and its actions: None if they are no longer all kept."""
        shape = len(self._actions), len(self.indices), self.codecs.action.width
        actions, episodes = np.array(self._actions, np.float32).reshape(shape), []
        for position, (index, origin) in enumerate(zip(self.indices, self._origins, strict=True)):
            length = self._clock - origin[2]
            is_kept = length <= min(KEPT_ACTIONS, len(actions))
            own = actions[len(actions) - length :, position] if is_kept else None
            episodes.append({"index": index, "origin": origin, "actions": own})
        return episodes

    def _forget_old_actions(self) -> None:
        longest = self._clock - min(origin[2] for origin in self._origins)
        del self._actions[: max(0, len(self._actions) - min(longest, KEPT_ACTIONS))]
