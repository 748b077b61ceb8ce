"""What every side trains. Standard library only: the rejax venv imports this too."""

from dataclasses import dataclass

CORES = 2
LEARNING_RATE = 3e-4
HIDDEN = (64, 64)


@dataclass(frozen=True)
class Workload:
    """Separate policy and value networks, or for images one CNN. No normalisers.

    For a language model, `env` is the model and an env step is a completion.
    """

    name: str
    env: str
    num_envs: int
    rollout_steps: int
    batch_size: int
    epochs: int
    hidden: tuple[int, ...] = HIDDEN
    activation: str = "tanh"
    # Of a language model; 0 trains all its weights.
    lora_rank: int | None = None

    @property
    def iteration_steps(self) -> int:
        return self.num_envs * self.rollout_steps

    @property
    def atari(self) -> bool:
        return self.env.startswith("ALE/")

    @property
    def minatar(self) -> bool:
        return self.env.startswith("minatar")


NARROW = Workload("narrow", "CartPole-v1", 8, 128, 256, 4)
WIDE = Workload("wide", "CartPole-v1", 64, 128, 2048, 4)
CHEETAH = Workload("cheetah", "HalfCheetah-v5", 8, 256, 64, 10)
PONG = Workload("pong", "ALE/Pong-v5", 8, 128, 256, 4)
WIDE_MLP = Workload("wide MLP", "CartPole-v1", 64, 128, 2048, 4, (1024, 1024))
# The sizes of rl-tools' own PPO benchmark.
PENDULUM = Workload("pendulum", "Pendulum-v1", 4, 1024, 256, 2, activation="relu")
DOCKING = Workload("docking", "examples.compiled_env:Docking", 8, 128, 256, 4)
MINATAR = Workload("minatar", "minatar.gym:BaseEnv", 8, 128, 256, 4, (128,), "relu")
MINATAR_GAME = {"game": "breakout", "use_minimal_action_set": True}
# The command with no flags. Its sizes are the recipe's.
BARE_COMMAND = Workload("no flags", "CartPole-v1", 16, 64, 256, 6)

_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRPO = Workload("GRPO, all weights", _LM, 16, 1, 16, 1, lora_rank=0)
GRPO_LORA = Workload("GRPO, LoRA", _LM, 16, 1, 16, 1, lora_rank=8)
PROMPTS, GROUP, NEW_TOKENS, TEXT_LEARNING_RATE = "examples/text_choice_prompts.jsonl", 8, 16, 1e-6


def by_turns(completions: list[object], **_: object) -> list[float]:
    """A reward that costs nothing, and gives every completion an advantage."""
    return [float(number % 2) for number in range(len(completions))]


_VECTORS = NARROW, WIDE, CHEETAH, PENDULUM, DOCKING, WIDE_MLP, BARE_COMMAND
WORKLOADS = {w.name: w for w in (*_VECTORS, MINATAR, PONG, GRPO, GRPO_LORA)}
