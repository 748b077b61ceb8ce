"""The loss of a minibatch, in torch. An edit here sends runs to the torch backend."""

import math

import torch
from torch import Tensor

from ppo_mpi.base.trees import Tree
from ppo_mpi.config.options import Config

MAX_LOG_IMPORTANCE = math.log(100.0)


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """−min(r·A, clip(r, 1−ε, 1+ε)·A)."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def decoupled_surrogate(
    logp: Tensor, logp_proximal: Tensor, logp_behaviour: Tensor, advantage: Tensor, clip: float
) -> Tensor:
    """(π_prox/π_behav) times the clipped surrogate of π/π_prox, with π/π_behav capped at 100."""
    behaviour = torch.maximum(logp_behaviour, logp.detach() - MAX_LOG_IMPORTANCE)
    # One exponential of summed logarithms: the two factors alone can overflow.
    log_ratio = logp - logp_proximal
    lowest = math.log(1 - clip) if clip < 1 else -math.inf
    bounded = torch.where(
        advantage >= 0, log_ratio.clamp(max=math.log(1 + clip)), log_ratio.clamp(min=lowest)
    )
    return -advantage * (logp_proximal - behaviour + bounded).exp()


def value_error(value: Tensor, target: Tensor, old_value: Tensor, clip: float | None) -> Tensor:
    """(V − target)². With `clip`, the larger of that and the error of V held near its old value."""
    error = (value - target).square()
    if clip is None:
        return error
    held = old_value + (value - old_value).clamp(-clip, clip)
    return torch.maximum(error, (held - target).square())


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """r − 1 − log r: unbiased, and never negative."""
    return log_ratio.expm1() - log_ratio


# The per-sample loss, and the per-sample figures that are logged.
Terms = tuple[Tensor, dict[str, Tensor]]


def policy_phase_loss(
    batch: Tree, outputs: Tree, plan: Config, policy: Tensor | None = None
) -> Terms:
    """loss = policy + vf_coef·value − ent_coef·entropy + kl_coef·½(log ratio)².

    The proximal policy is the batch's `logp_proximal`, or else the behaviour policy. `policy` is
    the result of a user's `policy_loss`, which replaces the surrogate.
    """
    logp, advantage, clip = outputs["logp"], batch["advantage"], plan.clip
    log_ratio = logp - batch.get("logp_proximal", batch["logp"])
    if policy is None and "logp_proximal" in batch:
        proximal = batch["logp_proximal"]
        policy = decoupled_surrogate(logp, proximal, batch["logp"], advantage, clip)
    elif policy is None:
        policy = clipped_surrogate(log_ratio, advantage, clip)
    if plan.kl_coef:
        policy = policy + 0.5 * plan.kl_coef * log_ratio.square()
    value = value_error(outputs["value"], batch["target"], batch["value"], plan.value_clip)
    loss = policy + plan.vf_coef * value
    if plan.ent_coef:
        loss = loss - plan.ent_coef * outputs["entropy"]
    log_ratio = log_ratio.detach()
    return loss, {
        "loss_policy": policy,
        "loss_value": value,
        "entropy": outputs["entropy"],
        "approx_kl": approximate_kl(log_ratio),
        "clip_fraction": (log_ratio.expm1().abs() > clip).float(),
    }


def auxiliary_phase_loss(batch: Tree, outputs: Tree, plan: Config) -> Terms:
    """Teach the policy's features the value, while the clone loss holds the policy still."""
    value = (outputs["value"] - batch["target"]).square()
    auxiliary = (outputs["auxiliary_value"] - batch["target"]).square()
    loss = plan.vf_coef * (value + auxiliary) + plan.clone_coef * outputs["clone_kl"]
    return loss, {
        "loss_value": value,
        "loss_auxiliary": auxiliary,
        "loss_clone": outputs["clone_kl"],
    }
