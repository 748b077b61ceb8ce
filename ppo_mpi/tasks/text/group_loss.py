"""The loss of grpo and rloo: the usual one, with no value to learn."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from ppo_mpi.base.trees import Tree
from ppo_mpi.config.options import Config
from ppo_mpi.learn.losses import Loss, Terms, approximate_kl, clipped_surrogate

# The log ratios of a long completion's tokens can add up to more than float32 can exponentiate.
_MAX_LOG_RATIO = 20.0


class GrpoLoss(Loss):
    """A mean over tokens. Each pays β·(e^d − d − 1), with d = log π_start − log π."""

    def __call__(self, batch: Tree, outputs: Tree, plan: Config) -> Terms:
        loss, figures = super().__call__(batch, outputs, replace(plan, vf_coef=0.0))
        del figures["loss_value"]
        if "logp_reference" in batch:
            kl = approximate_kl(batch["logp_reference"] - outputs["logp"])
            figures["loss_reference"] = batch["reference_kl_coef"][:, None] * kl
            loss = loss + figures["loss_reference"]
        return loss, figures


class RlooLoss(Loss):
    """A mean over completions, each with one ratio. A term for each token is averaged in it."""

    def __init__(self, config: Config, trained: Iterable[Tensor]) -> None:
        super().__init__(config, lambda batch: batch, trained)
        self._policy = self._policy or _sequence_surrogate

    def __call__(self, batch: Tree, outputs: Tree, plan: Config) -> Terms:
        loss, figures = super().__call__(batch, outputs, replace(plan, vf_coef=0.0))
        del figures["loss_value"]
        clipped = _sequence_log_ratio(batch, outputs).expm1().abs() > plan.clip
        figures["clip_fraction"] = clipped.expand_as(loss)
        share = 1 / batch["valid"].sum(1, keepdim=True)
        figures = {name: figure * share for name, figure in figures.items()}
        # Each completion has one first token, so it counts as one sample.
        return loss * share, figures | {"samples": batch["first"]}


def group_loss(config: Config, trained: Iterable[Tensor]) -> Loss:
    if config.algo == "rloo":
        return RlooLoss(config, trained)
    return GrpoLoss(config, lambda batch: batch, trained)


def _sequence_surrogate(batch: Tree, outputs: Tree) -> Tensor:
    return clipped_surrogate(_sequence_log_ratio(batch, outputs), batch["advantage"], batch["clip"])


def _sequence_log_ratio(batch: Tree, outputs: Tree) -> Tensor:
    """[rows, 1]. Both log-probabilities are 0 past a completion's end."""
    return (outputs["logp"] - batch["logp"]).sum(1, keepdim=True).clamp(max=_MAX_LOG_RATIO)
