"""The state that all ranks hold alike. With the shards', it is a checkpoint."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from ppo_mpi.backends.interface import Actor, Trainable
from ppo_mpi.batch.adaptive_lr import AdaptiveLr
from ppo_mpi.batch.plan import Plan
from ppo_mpi.envs.group import Call
from ppo_mpi.functional.moments import Moments
from ppo_mpi.functional.noise import NoiseEstimate
from ppo_mpi.metrics.episodes import EpisodeWindow
from ppo_mpi.models.user_modules import UserModules

# A mean over fewer episodes than this says too little to finish a run or to name a best policy.
_MIN_EPISODES = 10


@dataclass
class PolicyState:
    """All that training changes about one policy."""

    # It holds the weights, the optimiser's state and the moving average.
    backend: Trainable
    # The actor whose normaliser follows `observations`, if one does.
    normalized: Actor | None = None
    user_modules: UserModules = field(default_factory=UserModules)
    adam_steps: dict[str, int] = field(default_factory=dict)
    skipped_in_a_row: int = 0
    # The total weight in the proximal policy's moving average; 0 until it is first set.
    ewma_weight: float = 0.0
    adaptive_lr: AdaptiveLr = field(default_factory=AdaptiveLr)
    noise: NoiseEstimate = field(default_factory=NoiseEstimate)
    observations: Moments = field(default_factory=Moments)
    returns: Moments = field(default_factory=Moments)
    advantages: Moments = field(default_factory=Moments)

    @property
    def steps(self) -> int:
        """Its own share of the run's gradient steps."""
        return sum(self.adam_steps.values())

    @property
    def normalizer(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean that is taken from observations, and the factor that then scales them."""
        moments = self.observations
        scale = 1 / moments.deviation if moments.weight else 1
        return np.asarray(moments.mean, np.float32), np.asarray(scale, np.float32)

    def set_observations(self, moments: Moments) -> None:
        self.observations = moments
        if self.normalized:
            self.normalized.set_normalizer(*self.normalizer)

    def state_dict(self) -> dict[str, Any]:
        """Its parts of a checkpoint, where `run` also holds the RunState."""
        figures = {name: getattr(self, name) for name in POLICY_FIELDS}
        users = {
            "modules": self.user_modules.state_dict(),
            "optimizer": self.backend.optimizer_state(),
        }
        return {"run": figures, "vectors": self.backend.vectors()} | users

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.user_modules.load_state_dict(saved.get("modules", {}))
        self.backend.load_vectors(saved["vectors"])
        self.backend.load_optimizer_state(saved.get("optimizer", {}))
        for name in saved["run"].keys() & POLICY_FIELDS:
            value, kind = saved["run"][name], type(getattr(self, name))
            setattr(self, name, kind(*value) if isinstance(value, tuple) else value)
        self.set_observations(self.observations)


POLICY_FIELDS = [
    item.name
    for item in fields(PolicyState)
    if item.name not in ("backend", "normalized", "user_modules")
]


@dataclass
class RunState:
    plan: Plan
    iteration: int = 0
    epoch: int = 0
    env_steps: int = 0
    env_steps_before_rollout: int = 0
    grad_steps: int = 0
    skipped_steps: int = 0
    episodes: EpisodeWindow = field(default_factory=EpisodeWindow)
    best_return: float | None = None
    # How often the run was re-sharded; each time, the shards get new random streams.
    generation: int = 0
    calls: list[Call] = field(default_factory=list)
    user_state: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"plan": vars(self.plan), "episodes": vars(self.episodes)}

    @classmethod
    def from_dict(cls, saved: dict[str, Any], plan: Plan) -> "RunState":
        """The plan follows from the config. A field that `saved` lacks takes its default."""
        own = {name: value for name, value in saved.items() if name not in POLICY_FIELDS}
        own |= {"plan": plan, "episodes": EpisodeWindow(**saved["episodes"])}
        return cls(**own)

    @property
    def out_of_grad_steps(self) -> bool:
        limit = self.plan.max_grad_steps
        return limit is not None and self.grad_steps >= limit

    @property
    def settled_return(self) -> float | None:
        """The latest episode_return, once enough episodes have ended."""
        return self.metrics.get("episode_return") if self.episodes.count >= _MIN_EPISODES else None

    def passed_multiple_of(self, env_steps: int | None) -> bool:
        """Whether the latest rollout took the run past a multiple of `env_steps`."""
        if not env_steps:
            return False
        return self.env_steps // env_steps > self.env_steps_before_rollout // env_steps
