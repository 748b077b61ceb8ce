"""The terms of `learn/losses.py`. Each writes its figures, and its weighted derivative."""

from ppo_mpi.kernels.compiler import Kernel
from ppo_mpi.kernels.cpu import LANES
from ppo_mpi.kernels.elementary import exp
from ppo_mpi.kernels.lanes import where
from ppo_mpi.kernels.matrix import Columns, Scalars

# The columns of `settings`. SURROGATE is 0 where a user's policy_loss takes its place.
CLIP, KL_COEF, SURROGATE, MAX_LOG_IMPORTANCE, VALUE_CLIP, VF_COEF, LINEAR_COEF = range(7)
POLICY_FIGURES = "loss_policy", "loss_value", "entropy", "approx_kl", "clip_fraction"
AUXILIARY_FIGURES = "loss_value", "loss_auxiliary", "loss_clone"


@Kernel
def surrogate(
    rows: int,
    logp: Columns,
    proximal: Columns,
    behaviour: Columns,
    advantage: Columns,
    weight: Columns,
    settings: Scalars,
    loss: Columns,
    kl: Columns,
    beyond: Columns,
    d_logp: Columns,
) -> None:
    """decoupled_surrogate, plus the KL penalty. It is clipped_surrogate where the proximal policy
    is the behaviour policy and the importance has no cap."""
    clip, kl_coef = settings[0, CLIP], settings[0, KL_COEF]
    for row in range(0, rows, LANES):
        gain, log_ratio = advantage[row, 0], logp[row, 0] - proximal[row, 0]
        ratio, bound = exp(log_ratio), where(gain >= 0, 1 + clip, 1 - clip)
        clipped = ((gain >= 0) & (ratio > bound)) | ((gain < 0) & (ratio < bound))
        least = logp[row, 0] - settings[0, MAX_LOG_IMPORTANCE]
        older = where(behaviour[row, 0] < least, least, behaviour[row, 0])
        importance = exp(where(clipped, proximal[row, 0], logp[row, 0]) - older)
        gained = where(settings[0, SURROGATE] > 0, gain * importance * where(clipped, bound, 1), 0)
        loss[row, 0] = 0.5 * kl_coef * log_ratio * log_ratio - gained
        d_logp[row, 0] = weight[row, 0] * (kl_coef * log_ratio - where(clipped, 0, gained))
        kl[row, 0] = where(ratio - 1 < log_ratio, 0, ratio - 1 - log_ratio)
        beyond[row, 0] = where(abs(ratio - 1) > clip, 1, 0)


@Kernel
def value_error(
    rows: int,
    value: Columns,
    target: Columns,
    old: Columns,
    weight: Columns,
    settings: Scalars,
    loss: Columns,
    d_value: Columns,
) -> None:
    clip = settings[0, VALUE_CLIP]
    for row in range(0, rows, LANES):
        error, change = value[row, 0] - target[row, 0], value[row, 0] - old[row, 0]
        held = old[row, 0] + where(change > 0, clip, -clip) - target[row, 0]
        clipped = (abs(change) > clip) & (abs(held) > abs(error))
        loss[row, 0] = where(clipped, held * held, error * error)
        d_value[row, 0] = weight[row, 0] * settings[0, VF_COEF] * where(clipped, 0, 2 * error)


@Kernel
def linear_term(
    rows: int, x: Columns, weight: Columns, settings: Scalars, figure: Columns, dx: Columns
) -> None:
    """The entropy bonus, or the clone loss."""
    for row in range(0, rows, LANES):
        figure[row, 0], dx[row, 0] = x[row, 0], weight[row, 0] * settings[0, LINEAR_COEF]


@Kernel
def keep_valid(rows: int, importance: Columns, valid: Columns, weight: Columns) -> None:
    for row in range(0, rows, LANES):
        weight[row, 0] = importance[row, 0] * valid[row, 0]
