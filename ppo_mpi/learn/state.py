"""The state that all ranks hold alike. With the shards', it is a checkpoint."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.base.moments import NO_VARIANCE, Moments, pooled_moments, unit_free_scale
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import plan_values, steps_to_collect
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.backend import Actor, Trainable
from ppo_mpi.nets.user_modules import UserModules
from ppo_mpi.parallel.world import World

WINDOW = 100
# A method name and its arguments, from `Trainer.call_envs`.
Call = tuple[str, tuple[Any, ...]]

# Step of the rollout at which it ended, environment, raw return, length, and logged info values.
# A plain tuple, since hundreds cross between ranks in each iteration.
Episode = tuple[int, int, float, int, dict[str, float]]


@dataclass
class EpisodeWindow:
    count: int = 0
    latest: list[Episode] = field(default_factory=list)

    def add(self, latest: list[Episode], count: int) -> None:
        """`count` is how many finished, of which only the latest WINDOW need be given."""
        self.count += count
        self.latest = (self.latest + latest)[-WINDOW:]

    def figures(self, info_keys: Sequence[str] = ()) -> dict[str, Any]:
        infos = [episode[4] for episode in self.latest] if info_keys else []
        return {key: _mean([i[key] for i in infos if key in i]) for key in info_keys} | {
            "episodes": self.count,
            "episode_return": _mean([episode[2] for episode in self.latest]),
            "episode_length": _mean([episode[3] for episode in self.latest]),
        }


def in_force(calls: Sequence[Call]) -> list[Call]:
    """Without the settings that a later call replaces before any other kind of call comes."""
    kept: list[Call] = []
    settings: dict[Any, Call] = {}
    for call in calls:
        if key := _setting(call):
            settings.pop(key, None)
            settings[key] = call
        else:
            kept += [*settings.values(), call]
            settings.clear()
    return [*kept, *settings.values()]


def _setting(call: Call) -> tuple[str, ...] | None:
    """What a call such as set_level(2) sets."""
    name, arguments = call
    if name == "set_wrapper_attr" and arguments:
        return name, str(arguments[0])
    is_one_value = len(arguments) == 1 and not isinstance(arguments[0], Mapping)
    return (name,) if name.startswith("set_") and is_one_value else None


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


# A mean over fewer episodes than this says too little to finish a run or to name a best policy.
_MIN_EPISODES = 10


class NoiseEstimate(NamedTuple):
    """Moving averages of the per-sample gradient variance S and the true gradient's square G²."""

    variance: float = 0.0
    signal: float = 0.0
    measurements: int = 0

    @property
    def scale(self) -> float | None:
        """S / G². None until G² is positive: a single estimate of it need not be."""
        return self.variance / self.signal if self.signal > 0 else None


class AdaptiveLr(NamedTuple):
    """The plan's values when the steering began, and the factor that it has found since."""

    lr: float = 0.0
    batch_size: int = 0  # 0 until it begins
    gain: float = 1.0

    def step_size(self, batch_size: int) -> float:
        """Adam's square-root rule answers a resize before any KL is measured at the new size."""
        return self.lr * self.gain * math.sqrt(batch_size / self.batch_size)


@dataclass
class PolicyState:
    """All that training changes about one policy."""

    # It holds the weights, the optimiser's state and the moving average.
    backend: Trainable
    # The actor whose normaliser follows `observations`, if one does.
    normalized: Actor | None = None
    user_modules: UserModules = field(default_factory=UserModules)
    unit_free: bool = False
    # Features that are standardised together, as `pooled_moments` takes them.
    pooled: Sequence[np.ndarray] = ()
    adam_steps: dict[str, int] = field(default_factory=dict)
    skipped_in_a_row: int = 0
    # The total weight in the proximal policy's moving average; 0 until it is first set.
    ewma_weight: float = 0.0
    adaptive_lr: AdaptiveLr = field(default_factory=AdaptiveLr)
    noise: NoiseEstimate = field(default_factory=NoiseEstimate)
    observations: Moments = field(default_factory=Moments)
    returns: Moments = field(default_factory=Moments)
    advantages: Moments = field(default_factory=Moments)
    # Whether a warm start's critic still waits for the deviation that the rewards are divided by.
    has_raw_values: bool = False

    @property
    def steps(self) -> int:
        """Its own share of the run's gradient steps."""
        return sum(self.adam_steps.values())

    @property
    def normalizer(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean that is taken from observations, and the factor that then scales them."""
        moments = pooled_moments(self.observations, self.pooled)
        scale = 1 / moments.deviation if moments.weight else 1
        if self.unit_free:
            scale = unit_free_scale(moments)
        return np.asarray(moments.mean, np.float32), np.asarray(scale, np.float32)

    @property
    def reward_unit(self) -> float:
        """What normalize_reward divides by. Without that, it is 1."""
        if self.unit_free:
            return math.sqrt(self.returns.variance) if self.returns.variance > NO_VARIANCE else 1.0
        return self.returns.deviation

    def set_observations(self, moments: Moments) -> None:
        self.observations = moments
        if self.normalized:
            self.normalized.set_normalizer(*self.normalizer)

    def scale_values(self, factor: float) -> None:
        tensors, heads = self.backend.tensors(), ("value_head.", "auxiliary_head.")
        scaled = {n: a * np.float32(factor) for n, a in tensors.items() if n.startswith(heads)}
        self.backend.load_tensors(tensors | scaled)

    def state_dict(self) -> dict[str, Any]:
        """Its parts of a checkpoint, where `run` also holds the RunState."""
        figures = {name: getattr(self, name) for name in POLICY_FIELDS}
        users = {
            "network": self.backend.state_dict(),
            "modules": self.user_modules.state_dict(),
            "optimizer": self.backend.optimizer.state_dict() if self.backend.optimizer else {},
        }
        return {"run": figures, "vectors": self.backend.vectors()} | users

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.backend.load_state_dict(saved.get("network", {}))
        then, now = (own["weights"].size for own in (saved["vectors"], self.backend.vectors()))
        if then != now:
            raise UsageError(
                f"The checkpoint has {then:,} weights, but the network now has {now:,}. "
                "Resume with the run's own model, hooks and environment."
            )
        self.user_modules.load_state_dict(saved.get("modules", {}))
        self.backend.load_vectors(saved["vectors"])
        if self.backend.optimizer:
            self.backend.optimizer.load_state_dict(saved.get("optimizer", {}))
        for name in saved["run"].keys() & POLICY_FIELDS:
            value, kind = saved["run"][name], type(getattr(self, name))
            setattr(self, name, kind(*value) if isinstance(value, tuple) else value)
        self.set_observations(self.observations)


POLICY_FIELDS = [
    item.name
    for item in fields(PolicyState)
    if item.name not in ("backend", "normalized", "user_modules", "unit_free")
]


@dataclass
class RunState:
    # The options in force. It is replaced only at a boundary, by rank 0's broadcast.
    plan: Config
    iteration: int = 0
    epoch: int = 0
    env_steps: int = 0
    env_steps_before_rollout: int = 0
    grad_steps: int = 0
    skipped_steps: int = 0
    episodes: EpisodeWindow = field(default_factory=EpisodeWindow)
    best_return: float | None = None
    # A digest of the held-out task that it is a score on, if it is.
    best_is_on: str | None = None
    # How often the run was re-sharded; each time, the shards get new random streams.
    generation: int = 0
    calls: list[Call] = field(default_factory=list)
    # How many episodes had ended when a call last changed the task.
    episodes_before_task: int = 0
    # Whether the user changed the model before a job's first rollout.
    was_edited: bool = False
    # What `tasks/health.py` has seen so far.
    health: dict[str, Any] = field(default_factory=dict)
    # Of the per-step info values that have come up so far.
    info_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    user_state: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"plan": plan_values(self.plan), "episodes": vars(self.episodes)}

    @classmethod
    def from_dict(cls, saved: dict[str, Any], plan: Config) -> "RunState":
        """The plan follows from the config. A field that `saved` lacks takes its default."""
        own = {name: value for name, value in saved.items() if name not in POLICY_FIELDS}
        own |= {"plan": plan, "episodes": EpisodeWindow(**saved["episodes"])}
        return cls(**own)

    @property
    def may_be_pretrained(self) -> bool:
        return bool(self.plan.warm_start or self.was_edited)

    @property
    def out_of_env_steps(self) -> bool:
        return not steps_to_collect(self.plan, self.env_steps)

    @property
    def out_of_grad_steps(self) -> bool:
        limit = self.plan.max_grad_steps
        return limit is not None and self.grad_steps >= limit

    @property
    def settled_return(self) -> float | None:
        """The latest episode_return, once enough episodes have ended."""
        return self.metrics.get("episode_return") if self.episodes.count >= _MIN_EPISODES else None

    def doubt_about_info(self, row: Mapping[str, Any]) -> str | None:
        """Names those of `info_keys` that seem to be misspelt. `row` has their logged means."""
        plan, ended = self.plan, self.episodes.count
        if plan.step_info_keys:  # a hook that reads zeros does harm, so this comes early
            absent = [key for key in plan.info_keys if key not in self.info_shapes]
            is_due, what = ended >= plan.num_envs, "No step has had {}, so hooks get zeros"
        else:
            absent = [key for key in plan.info_keys if row[key] is None]
            is_due, what = ended >= WINDOW, "No recent episode ended with a number as {}"
        names = " or ".join(f"info[{key!r}]" for key in absent)
        return f"{what.format(names)}. Check info_keys." if absent and is_due else None

    def passed_multiple_of(self, env_steps: int | None) -> bool:
        """Whether the latest rollout took the run past a multiple of `env_steps`.

        A run may end up to num_envs − 1 steps short of `total_steps`, and then counts as there.
        """
        if not env_steps:
            return False
        reached = self.env_steps
        if self.out_of_env_steps:
            reached = max(reached, self.plan.total_steps or 0)
        return reached // env_steps > self.env_steps_before_rollout // env_steps


@dataclass(frozen=True)
class Context:
    """What the parts that train one policy work with."""

    state: RunState
    policy: PolicyState
    world: World
    # The root of this policy's random streams; and its name, where a run has several.
    seed: int
    name: str = ""

    @property
    def plan(self) -> Config:
        return self.state.plan

    @property
    def backend(self) -> Trainable:
        return self.policy.backend

    @property
    def shards(self) -> range:
        """This rank's."""
        return self.world.shards_of(self.state.plan.shards)
