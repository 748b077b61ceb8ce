"""The loss of a minibatch, in torch. An edit here sends runs to the torch backend."""

from torch import Tensor

from ppo_mpi.backends.interface import Objective
from ppo_mpi.functional import losses
from ppo_mpi.functional.trees import Tree

# The per-sample loss, and the per-sample figures that are logged.
Terms = tuple[Tensor, dict[str, Tensor]]


def policy_phase_loss(
    batch: Tree, outputs: Tree, objective: Objective, policy: Tensor | None = None
) -> Terms:
    """`policy` is the result of a user's `policy_loss`, which replaces the surrogate."""
    logp, advantage, clip = outputs["logp"], batch["advantage"], objective.clip
    log_ratio = logp - batch.get("logp_proximal", batch["logp"])
    if policy is None and "logp_proximal" in batch:
        proximal = batch["logp_proximal"]
        policy = losses.decoupled_surrogate(logp, proximal, batch["logp"], advantage, clip)
    elif policy is None:
        policy = losses.clipped_surrogate(log_ratio, advantage, clip)
    if objective.kl_coef:
        policy = policy + 0.5 * objective.kl_coef * log_ratio.square()
    value = losses.value_error(
        outputs["value"], batch["target"], batch["value"], objective.value_clip
    )
    loss = policy + objective.vf_coef * value
    if objective.ent_coef:
        loss = loss - objective.ent_coef * outputs["entropy"]
    log_ratio = log_ratio.detach()
    return loss, {
        "loss_policy": policy,
        "loss_value": value,
        "entropy": outputs["entropy"],
        "approx_kl": losses.approximate_kl(log_ratio),
        "clip_fraction": (log_ratio.expm1().abs() > clip).float(),
    }


def auxiliary_phase_loss(batch: Tree, outputs: Tree, objective: Objective) -> Terms:
    """Teach the policy's features the value, while the clone loss holds the policy still."""
    value = (outputs["value"] - batch["target"]).square()
    auxiliary = (outputs["auxiliary_value"] - batch["target"]).square()
    loss = objective.vf_coef * (value + auxiliary) + objective.clone_coef * outputs["clone_kl"]
    return loss, {
        "loss_value": value,
        "loss_auxiliary": auxiliary,
        "loss_clone": outputs["clone_kl"],
    }
