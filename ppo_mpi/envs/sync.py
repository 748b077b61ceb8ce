"""Step single environments one after another, resetting each within the step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ppo_mpi.envs.group import Call, Ending, EnvError, Seeds, Step, env_error
from ppo_mpi.envs.restore import REPLAY_LIMIT, call_env, generator_state, restore, saved_layers
from ppo_mpi.spaces.codecs import Codecs
from ppo_mpi.spaces.observations import MASK_KEY, Observations

_METHOD = "action_masks"


class SyncEnvs:
    """It records how each episode began and the actions since, from which it can be replayed."""

    keeps_every_final = False

    def __init__(
        self,
        make: Callable[[], Any],
        codecs: Codecs,
        indices: Sequence[int],
        seeds: Seeds,
        episodic_life: bool = False,
    ) -> None:
        self._make, self._codecs, self._seeds = make, codecs, seeds
        self._encode, self._decode = codecs.observation.encode_each, codecs.action.decode_each
        self._episodic_life = episodic_life
        self._envs: list[Any] = []
        self._indices: list[int] = []
        self._lives: list[int] = []
        # For each environment: the seed, the generator's state (None in the seeded first episode),
        # the clock and the number of calls made, all as its episode began.
        self._origins: list[tuple[int, Any, int, int]] = []
        self._actions: list[np.ndarray] = []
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
        observations, rewards, infos, endings = [], [], [], []
        origins, position = self._origins.copy(), 0
        try:
            for position, action in enumerate(self._decode(actions)):
                obs, reward, terminated, truncated, info = self._envs[position].step(action)
                rewards.append(float(reward) if isinstance(reward, float) else _as_float(reward))
                if terminated or truncated:
                    kept = self.keeps_every_final or not terminated
                    final = self._checked_final(obs, position) if kept else None
                    endings.append(Ending(position, bool(terminated), final, dict(info)))
                    obs, info = self._next_episode(position)
                elif self._episodic_life and self._lost_life(position, info):
                    endings.append(Ending(position, True, None, info, game_over=False))
                observations.append(obs)
                infos.append(info)
            position = -1
            self.obs = self._observe(observations, infos, 0)
            if fault := self._codecs.fault_in(self.obs, rewards):
                raise env_error(fault, self._indices, self._clock)
        except Exception as error:
            position = error.position if isinstance(error, EnvError) else position
            if position >= 0:
                self._blame(error, position, origins[position])
            raise
        return Step(rewards, endings)

    def resize(self, indices: Sequence[int]) -> int:
        kept = min(len(self._envs), len(indices))
        for env in self._envs[kept:]:
            env.close()
        del self._envs[kept:], self._origins[kept:], self._lives[kept:]
        self._indices = list(indices)
        parts = [{key: array[:kept] for key, array in self.obs.items()}] if kept else []
        for position in range(kept, len(indices)):
            self._envs.append(self._make())
            self._origins.append((0, None, 0, 0))
            self._lives.append(0)
            for _, call in self._calls:
                call_env(self._envs[position], call)
            parts.append(self._seeded_episode(position))
        self.obs = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        if fault := self._codecs.fault_in(self.obs):
            raise env_error(fault, self._indices, self._clock)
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
        return state | {"episodes": episodes}

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        self._clock, self._calls, self._lives = state["clock"], state["calls"], state["lives"]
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
            if reason := restore(
                self._envs[position], episode, self._calls, self._codecs, expected
            ):
                failures[position] = reason
                for key, array in self._seeded_episode(position).items():
                    self.obs[key][position] = array[0]
        self._actions = list(actions)
        return failures

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()

    def _seeded_episode(self, position: int) -> Observations:
        env, seed = self._envs[position], self._seeds.of(self._indices[position], self._clock)
        self._origins[position] = origin = seed, None, self._clock, len(self._calls)
        try:
            env.action_space.seed(seed)
            env.observation_space.seed(seed + 1)
            obs, info = env.reset(seed=seed)
        except Exception as error:
            self._blame(error, position, origin)
            raise
        self._lives[position] = info.get("lives", 0)
        if self._codecs.action.logits and env.has_wrapper_attr(_METHOD):
            self._mask_source = _METHOD
        elif self._codecs.action.logits and MASK_KEY in info:
            self._mask_source = MASK_KEY
        return self._observe([obs], [info], position)

    def _next_episode(self, position: int) -> tuple[Any, dict[str, Any]]:
        env, seed = self._envs[position], self._origins[position][0]
        self._origins[position] = seed, generator_state(env), self._clock, len(self._calls)
        obs, info = env.reset()
        if self._episodic_life:
            self._lives[position] = info.get("lives", 0)
        return obs, info

    def _lost_life(self, position: int, info: Mapping[str, Any]) -> bool:
        before, self._lives[position] = self._lives[position], info.get("lives", 0)
        return 0 < self._lives[position] < before

    def _observe(self, observations: list[Any], infos: list[Any], first: int) -> Observations:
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
        return obs

    def _masks(self, infos: list[Any], first: int) -> np.ndarray:
        masks = []
        for position, info in enumerate(infos, first):
            if self._mask_source == _METHOD:
                masks.append(self._envs[position].get_wrapper_attr(_METHOD)())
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

    def _episode(self, position: int, origin: tuple[int, Any, int, int]) -> dict[str, Any]:
        length, actions = self._clock - origin[2], None
        if length <= min(REPLAY_LIMIT, len(self._actions)):
            rows = [batch[position] for batch in self._actions[len(self._actions) - length :]]
            actions = np.array(rows, np.float32).reshape(length, self._codecs.action.width)
        return {"index": self._indices[position], "origin": origin, "actions": actions}

    def _forget_old_actions(self) -> None:
        longest = self._clock - min(origin[2] for origin in self._origins)
        del self._actions[: max(0, len(self._actions) - min(longest, REPLAY_LIMIT))]

    def _blame(self, error: Exception, position: int, origin: tuple[int, Any, int, int]) -> None:
        """Attach the episode to the exception, which otherwise reaches the caller as it is."""
        with suppress(AttributeError):
            error.evidence = self._episode(position, origin) | {"calls": self._calls}  # type: ignore[attr-defined]
            if not isinstance(error, EnvError):
                error.add_note(
                    f"In environment {self._indices[position]}, at its step {self._clock}."
                )


def _as_float(reward: Any) -> float:
    return float(reward.item() if hasattr(reward, "item") else reward)
