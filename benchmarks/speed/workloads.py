"""What every side trains. Standard library only: the rejax venv imports this too."""

from dataclasses import dataclass

CORES = 2
LEARNING_RATE = 3e-4
HIDDEN = (64, 64)


@dataclass(frozen=True)
class Workload:
    """Separate policy and value networks, or for Atari one Nature CNN. No normalisers."""

    name: str
    env: str
    num_envs: int
    rollout_steps: int
    batch_size: int
    epochs: int
    hidden: tuple[int, ...] = HIDDEN
    activation: str = "tanh"

    @property
    def iteration_steps(self) -> int:
        return self.num_envs * self.rollout_steps

    @property
    def atari(self) -> bool:
        return self.env.startswith("ALE/")


NARROW = Workload("narrow", "CartPole-v1", 8, 128, 256, 4)
WIDE = Workload("wide", "CartPole-v1", 64, 128, 2048, 4)
CHEETAH = Workload("cheetah", "HalfCheetah-v5", 8, 256, 64, 10)
PONG = Workload("pong", "ALE/Pong-v5", 8, 128, 256, 4)
WIDE_MLP = Workload("wide MLP", "CartPole-v1", 64, 128, 2048, 4, (1024, 1024))
# The sizes of rl-tools' own PPO benchmark.
PENDULUM = Workload("pendulum", "Pendulum-v1", 4, 1024, 256, 2, activation="relu")
DOCKING = Workload("docking", "examples.compiled_env:Docking", 8, 128, 256, 4)

WORKLOADS = {w.name: w for w in (NARROW, WIDE, CHEETAH, PENDULUM, DOCKING, PONG, WIDE_MLP)}
