"""The state that all ranks hold alike. With the weights and the shards, it is a checkpoint."""

from dataclasses import dataclass, field
from typing import Any

from ppo_mpi.batch.plan import Plan
from ppo_mpi.envs.group import Call
from ppo_mpi.functional.moments import Moments
from ppo_mpi.functional.noise import NoiseEstimate
from ppo_mpi.metrics.episodes import EpisodeWindow

# A mean over fewer episodes than this says too little to finish a run or to name a best policy.
_MIN_EPISODES = 10


@dataclass
class RunState:
    plan: Plan
    iteration: int = 0
    epoch: int = 0
    env_steps: int = 0
    env_steps_before_rollout: int = 0
    grad_steps: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    adam_steps: dict[str, int] = field(default_factory=dict)
    # The total weight in the proximal policy's moving average; 0 until it is first set.
    ewma_weight: float = 0.0
    noise: NoiseEstimate = field(default_factory=NoiseEstimate)
    observations: Moments = field(default_factory=Moments)
    returns: Moments = field(default_factory=Moments)
    advantages: Moments = field(default_factory=Moments)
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
        rebuilt: dict[str, Any] = {
            "plan": plan,
            "episodes": EpisodeWindow(**saved["episodes"]),
            "noise": NoiseEstimate(*saved["noise"]),
            **{name: Moments(*saved[name]) for name in ("observations", "returns", "advantages")},
        }
        return cls(**(saved | rebuilt))

    @property
    def lr(self) -> float:
        return self.plan.step_size(self.env_steps_before_rollout)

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
