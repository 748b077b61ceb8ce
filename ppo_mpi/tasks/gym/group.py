"""One shard's environments: what a step gives, and how they are made, rebuilt and restored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.base.generators import Generators
from ppo_mpi.base.streams import derived_seed
from ppo_mpi.errors import TrainingError
from ppo_mpi.learn.infos import Numbers
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.codecs import Codecs, Observations
from ppo_mpi.tasks.gym.checks import EnvChecks
from ppo_mpi.tasks.gym.restore import Unsaved
from ppo_mpi.tasks.gym.units import OWN_RETURN
from ppo_mpi.tasks.gym.wrappers import all_layers, call_env
from ppo_mpi.tasks.restarts import DIVERGENCE, Failures, Restart

DIVERGED = "The policy produced a non-finite action: it has diverged. Lower --lr."
_GOLDEN = (5**0.5 - 1) / 2


class Ending(NamedTuple):
    env: int  # position in the group
    terminated: bool
    # The last observation, as a batch of one, if the episode was truncated and so bootstraps.
    final: Observations | None
    info: Mapping[str, Any]
    # False for a lost life: learning treats it as an end, but the reported game goes on.
    game_over: bool = True

    @classmethod
    def of_failure(cls, env: int) -> "Ending":
        return cls(env, False, None, {}, False)

    @classmethod
    def of_divergence(cls, env: int, info: Mapping[str, Any]) -> "Ending":
        """Its row is idle, as a failure's is, but the episode so far is reported."""
        return cls(env, False, None, info)

    @property
    def is_failure(self) -> bool:
        """The step had no outcome: its row is idle, and the episode is cut before it."""
        return not (self.terminated or self.game_over)


class Step(NamedTuple):
    reward: Any
    endings: list[Ending]
    # Environments that spent this step on a reset: after a failure, or as their library demands.
    idle: np.ndarray | None = None
    # Positions, each with the values of `info_keys` that its step gave.
    infos: Sequence[tuple[int, Numbers]] = ()


class Reset(NamedTuple):
    obs: Observations
    # As the environment returned them.
    raw: Any
    info: Mapping[str, Any]


@dataclass(frozen=True)
class Seeds:
    """Seeds by global index. `generation` counts how often the run was re-sharded."""

    seed: int
    purpose: str = "env"
    generation: int = 0
    # If set, it is every seed.
    fixed: int | None = None

    def of(self, index: int, clock: int = 0) -> int:
        if self.fixed is not None:
            return self.fixed
        return derived_seed(self.seed, self.purpose, self.generation, index, clock)

    def after(self, failures: int) -> "Seeds":
        """Other seeds for each failure in a row, since it may be the seed that fails."""
        return replace(self, purpose=f"{self.purpose} restart {failures}") if failures else self


class EnvError(TrainingError):
    """An environment returned something that cannot be trained on."""

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position


def env_error(fault: tuple[int, str], indices: Sequence[int], clock: int) -> EnvError:
    position, what = fault
    return EnvError(
        f"Environment {indices[position]} returned {what} at its step {clock}. "
        "Fix the environment, or wrap it to replace such values.",
        position,
    )


class GroupSpec(NamedTuple):
    make: Callable[..., Any]
    codecs: Codecs
    checks: EnvChecks
    episodic_life: bool = False
    env_restarts: int = 0
    report: Callable[[Restart], None] = lambda restart: None
    # Whether it is known to draw only from np_random, and to carry nothing between episodes.
    is_known: bool = True
    # A vector environment's autoreset mode as it was seen to be; with True, by looking now.
    observed_mode: Callable[[bool], Any] = lambda looks: None
    # Those of `call_envs` that the environments are to begin with.
    calls: Sequence[Call] = ()
    # False for a trial or an evaluation, which no checkpoint holds.
    is_saved: bool = True


class EnvGroup(ABC):
    """A subclass steps, resets and restores its members. All else that befalls them is here.

    A member is one environment, or a vector environment that stands at position 0 for them all.
    """

    # Set it to get the last observation of terminated episodes too.
    keeps_every_final = False
    # Set it to get these values of each step's info.
    info_keys: Sequence[str] = ()

    def __init__(self, spec: GroupSpec, indices: Sequence[int], seeds: Seeds) -> None:
        self._spec, self.codecs, self._seeds = spec, spec.codecs, seeds
        self.indices: list[int] = []
        # What the policy acts on next: after an ending, the new episode's first observation.
        self.obs: Observations = {}
        self._members: list[Any] = []  # None until it is made, and again after a failure
        # By position. A member's code runs only with its own generators in use.
        self._generators: dict[int, Generators] = {}
        self._unsaved: dict[int, Unsaved] = {}
        self._calls = list(spec.calls)
        self._clock, self._steps_to_check = 0, spec.checks.steps
        self._failures = Failures(spec.env_restarts, spec.report)
        try:
            self.resize(indices)
        except BaseException:
            self.close()
            raise

    def step(self, actions: np.ndarray) -> Step:
        """The group may keep `actions`, so the caller must not reuse the array."""
        if self._spec.is_known:
            return self._step(actions)
        with self._generators[0]:
            return self._step(actions)

    def resize(self, indices: Sequence[int]) -> int:
        """Grow or shrink at the end. Returns how many environments kept their episodes."""
        kept = min(len(self._members), len(indices))
        for position in range(kept, len(self._members)):
            self._close(position)
        self.indices, self._members[kept:] = list(indices), [None] * (len(indices) - kept)
        parts = [{key: array[:kept] for key, array in self.obs.items()}] if kept else []
        parts += [self._begin(position).obs for position in range(kept, len(indices))]
        self.obs = _joined(parts)
        return kept

    def stagger(self, span: int, steps: int) -> list[int]:
        """Before a rollout of `steps`: reset those whose point in the first `span` lies within it.

        Returns their positions. Multiples of the golden ratio spread any number of them evenly.
        """
        if not 0 < self._clock < span:
            return []
        points = (index * _GOLDEN % 1 * span for index in self.indices)
        due = [at for at, point in enumerate(points) if 0 <= point - self._clock < steps]
        if due:
            self.obs = {name: array.copy() for name, array in self.obs.items()}
        for position in due:
            for name, first in self._reset_early(position).items():
                self.obs[name][position] = first[0]
        return due

    def call(self, call: Call) -> None:
        """Members that are made later get the call too."""
        for position, env in enumerate(self._members):
            with self._generators[position]:
                self._send(env, call)
        self._calls.append(call)

    def own_returns(self) -> list[float] | None:
        """Of the present episodes, if wrappers scale the rewards."""
        layers = (layer for env in self._members for layer in all_layers(env))
        found = [vars(layer)[OWN_RETURN] for layer in layers if OWN_RETURN in vars(layer)]
        return np.hstack(found)[-len(self.indices) :].tolist() if found else None

    def render(self) -> np.ndarray | None:
        """The first environment's picture."""
        return self._members[0].render()

    def state_dict(self) -> dict[str, Any]:
        state = {"clock": self._clock, "calls": self._calls, "failures": self._failures.recent}
        return state | {"obs": self.obs}

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        """Returns the positions that begin a new episode instead, each with the reason."""
        self._clock, self._calls = state["clock"], list(state["calls"])
        self._failures.recent = list(state.get("failures", []))
        size, parts, reasons = len(self.indices) // len(self._members), [], {}
        for position in range(len(self._members)):
            try:
                obs = {key: state["obs"][key][position : position + size] for key in self.obs}
                self._make_as_saved(position, self._saved_rest(position, state))
                with self._generators[position]:
                    if reason := self._restore(position, state, obs):
                        obs = self._reset(position, self._seeds).obs
            except Exception as error:  # it may be left in any state, so another takes its place
                reason = f"restoring it raised {error!r}"
                with suppress(Exception):
                    self._close(position)
                obs = self._begin(position).obs
            parts.append(obs)
            if reason:
                reasons.update(dict.fromkeys(range(position, position + size), reason))
        self.obs = _joined(parts)
        return reasons

    def close(self) -> None:
        for position in reversed(range(len(self._members))):
            self._close(position)

    @abstractmethod
    def _step(self, actions: np.ndarray) -> Step: ...

    @abstractmethod
    def _reset(self, position: int, seeds: Seeds) -> Reset:
        """Begin a seeded episode, in a new member if there is none."""

    @abstractmethod
    def _restore(self, position: int, state: dict[str, Any], obs: Observations) -> str | None:
        """Make all calls, and bring the member back to where it showed `obs`, or say why not."""

    def _reset_early(self, position: int) -> Observations:
        """Begin the next episode, as if this one had ended. A vector environment cannot."""
        raise NotImplementedError

    def _saved_rest(self, position: int, state: dict[str, Any]) -> dict[str, Any] | None:
        """The state of the member's `Unsaved`."""
        return None

    def _make_as_saved(self, position: int, rest: dict[str, Any] | None) -> None:
        """One that joined the run later was made from another seed, and may have drawn from it."""
        if rest and rest["seed"] != self._generators[position].seed:
            self._close(position)
            calls, self._calls = self._calls, []
            try:
                self._first_reset(position, replace(self._seeds, fixed=rest["seed"]))
            finally:
                self._calls = calls

    def _send(self, env: Any, call: Call) -> None:
        call_env(env, call)

    def _dispose(self, env: Any) -> None:
        env.close()

    def _adopt(self, position: int, env: Any) -> Any:
        self._spec.checks.claim(env)
        self._members[position] = env
        if not self._spec.is_known and self._spec.is_saved:
            self._unsaved[position] = Unsaved(env, self._generators[position])
        elif not self._spec.is_known:
            self._generators[position].share(all_layers(env))
        for call in self._calls:
            self._send(env, call)
        return env

    def _member(self, position: int, *size: Any) -> Any:
        env = self._members[position]
        return self._adopt(position, self._spec.make(*size)) if env is None else env

    def _close(self, position: int) -> None:
        env, self._members[position] = self._members[position], None
        self._generators.pop(position, None)
        self._unsaved.pop(position, None)
        if env is not None:
            self._spec.checks.release(env)
            # One that has failed may fail to close too, which must not hide the cause.
            with suppress(Exception) if self._failures.has_given_up else nullcontext():
                self._dispose(env)

    def _begin(self, position: int, failures: int = 0) -> Reset:
        """Begin a seeded episode, and try again for as long as restarts are allowed."""
        while True:
            try:
                return self._first_reset(position, self._seeds.after(failures))
            except Exception as error:
                failures = self._discard(position, error)

    def _first_reset(self, position: int, seeds: Seeds) -> Reset:
        seed = seeds.of(self.indices[position], self._clock)
        with self._generators.setdefault(position, Generators(seed)):
            reset = self._reset(position, seeds)
        if position in self._unsaved and not self._calls:  # a resume makes the calls afterwards
            self._unsaved[position].settle()
        return reset

    def _discard(self, position: int, error: Exception, actions: Any = ()) -> int:
        """Raise `error`, or close the member and return its failures at this step so far."""
        if not np.isfinite(actions).all():  # a new one would not cure a policy that has diverged
            raise error
        failures = self._failures.admit(error, self.indices[position], self._clock)
        with suppress(Exception):
            self._close(position)
        return failures

    def _note_divergence(self, position: int) -> None:
        what = "MuJoCo's simulation became unstable, and the episode ended before this step."
        self._spec.report(Restart(self._clock, self.indices[position], DIVERGENCE, what))

    def _checked(self, obs: Observations, first: int = 0, rewards: Any = ()) -> Observations:
        """Refuse what cannot be trained on. `obs` is of the positions from `first` on."""
        if fault := self.codecs.fault_in(obs, rewards):
            raise self._error(first + fault[0], fault[1])
        return obs

    def _error(self, position: int, what: str) -> EnvError:
        return env_error((position, what), self.indices, self._clock)


def _joined(parts: list[Observations]) -> Observations:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
