"""What a text run refuses at its start, and what it warns of."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ppo_mpi.base.files import BEST_MODEL, MODEL, holds_run
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.tasks.text.decoding import Decoder
from ppo_mpi.tasks.text.prompts import Prompt

# The gap in nats that rounding can explain, at a temperature of 1.
_ROUNDING = {"fp32": 0.02, "bf16": 1.0}


def check_options(config: Config) -> None:
    if not config.prompts:
        raise UsageError("lm needs prompts. Pass --prompts with a text, JSON, CSV or Parquet file.")
    if not config.reward:
        raise UsageError("lm needs a reward. Pass --reward with module:function or a classifier.")
    if config.eval_every and not config.eval_prompts:
        raise UsageError("With lm, eval_every needs held-out prompts. Pass --eval-prompts.")
    if config.backend == "fused":
        raise UsageError("backend=fused cannot be combined with lm. Use --backend torch.")
    if config.reference_kl_target and not config.reference_kl_coef:
        raise UsageError("reference_kl_target cannot adapt a reference_kl_coef of 0. Raise that.")


def check_no_model_is_overwritten(config: Config) -> None:
    out = config.out or config.resume
    for name in MODEL, BEST_MODEL:
        if out and Path(out, name).exists() and not holds_run(Path(out)):
            raise UsageError(
                f"{out} already holds {name}, which a new run would overwrite. Pass another --out."
            )


def held_out_warnings(
    config: Config, prompts: Sequence[Prompt], held_out: Sequence[Prompt]
) -> Iterator[str]:
    if held_out and not config.eval_every:
        yield "Without eval_every, only the evaluate command reads eval_prompts."
    trained = {ascii(prompt.conversation) for prompt in prompts} if held_out else set()
    if seen := [prompt for prompt in held_out if ascii(prompt.conversation) in trained]:
        yield (
            f"{len(seen):,} of the {len(held_out):,} held-out prompts are also trained on, "
            f"such as {seen[0].described}. Remove them from one file."
        )


def decoder_warnings(config: Config, decoder: Decoder) -> Iterator[str]:
    if not decoder.cached:
        yield "This model has no usable key-value cache, so decoding is slower."
    if not decoder.padded:
        yield "Padding changes this model's output, so only equal lengths share a batch."
    if config.has_groups and not decoder.policy.shares_prompts:
        yield "This model reads a group's prompt again for each completion, which is slower."


def iteration_warnings(config: Config, row: dict[str, float]) -> Iterator[str]:
    if row["decode_gap"] * min(config.temperature, 1) > _ROUNDING[config.precision]:
        yield (
            "Decoding and training give the same tokens different probabilities, so the gradient "
            "is biased; decode_gap logs by how much. Some models, such as Phi-3, encode positions "
            "otherwise past original_max_position_embeddings. Keep prompts and --max-new-tokens "
            "within that."
        )
    if row.get("equal_groups_fraction") == 1:
        yield (
            "An iteration had nothing to learn from: within each group, all rewards were equal. "
            "If equal_groups_fraction stays at 1, give partial credit, use easier or harder "
            "prompts, or raise --group-size or --temperature."
        )
