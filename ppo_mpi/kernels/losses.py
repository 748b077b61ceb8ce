"""The loss of `learn/losses.py`, restated in kernels, and the tape that finds its gradient.

To add an option, give it a field in `Settings` and its value in `Learning.aim_at`, and read it in a
term's kernel as `settings[0, AT.name]`. A term writes its figures and its weighted derivative. A
new term is called from `Learning._policy_phase_loss`, and its figure joins `POLICY_FIGURES`.
"""

import math
from collections.abc import Collection
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.base.trees import Tree
from ppo_mpi.config.options import Config
from ppo_mpi.kernels.compiler import LANES, Kernel
from ppo_mpi.kernels.lanes import clamp, exp, lanes, where
from ppo_mpi.kernels.layers import add_column_sums
from ppo_mpi.kernels.matrix import Columns, Scalars
from ppo_mpi.kernels.passes import Forward
from ppo_mpi.kernels.tape import NOTHING, Matrix
from ppo_mpi.kernels.weights import Model
from ppo_mpi.nets.backend import EVERY_TARGET, is_auxiliary

# What `ActorCritic.assess` gives a user's loss. A minibatch may bring "d_" and such a name: the
# gradient of that loss, which then joins that of the built-in one.
OUTPUTS = "params", "value", "values", "auxiliary_value", "features", "logp", "entropy"
POLICY_FIGURES = "loss_policy", "loss_value", "entropy", "approx_kl", "clip_fraction"
AUXILIARY_FIGURES = "loss_value", "loss_auxiliary", "loss_clone"
MOST_FIGURES = max(len(POLICY_FIGURES), len(AUXILIARY_FIGURES))
_MAX_LOG_IMPORTANCE = math.log(100.0)


class Settings(NamedTuple):
    """What the terms read of the plan."""

    clip: float
    kl_coef: float
    value_clip: float
    vf_coef: float
    entropy_weight: float
    bound_coef: float
    clone_coef: float
    max_log_importance: float
    # False where a user's policy_loss takes the surrogate's place.
    has_surrogate: bool


# Each one's column in a kernel's `settings`.
AT: Any = Settings._make(range(len(Settings._fields)))


class Learning:
    """For minibatches with these `fields`. Its last arrays are the loss sums and the gradient."""

    def __init__(
        self, model: Model, steps: int, masked: bool, fields: Collection[str], ewma: bool
    ) -> None:
        self._model, self._fields, self._ewma = model, fields, ewma
        self.tape = tape = model.tape(steps, masked)
        self._forward, self._values = Forward(model, tape), np.zeros(len(AT), np.float32)
        self._settings = Matrix(self._values, len(AT), 0)
        self._plan: Config | None = None
        auxiliary = is_auxiliary(fields)
        self.figures = AUXILIARY_FIGURES if auxiliary else POLICY_FIGURES
        figures = tape.columns(len(self.figures))
        self._figure = {name: figures.columns(i, i + 1) for i, name in enumerate(self.figures)}

        valid, weight = (tape.constant(1),) * 2
        if "importance" in fields:
            weight = tape.load("importance")
        if "valid" in fields:
            valid, importance = tape.load("valid", itemsize=1), weight
            tape.call(_keep_valid, importance, valid, weight := tape.columns(1))
        self._weight = weight
        if auxiliary:
            self._auxiliary_phase_loss()
        else:
            self._policy_phase_loss(ewma)
        for name in (name for name in OUTPUTS if f"d_{name}" in fields):
            output = getattr(self._forward, name)
            tape.copy(tape.array(f"d_{name}", output.width), tape.new_gradient(output))
        tape.call(add_column_sums, figures, valid, tape.sum("figures", figures.width))
        tape.backward()
        tape.link()
        # A minibatch's arrays, between the observations and the sums.
        self._read = itemgetter(*list(tape.arrays)[2:-2])
        self.row_bytes = sum(array.item_bytes for array in tape.arrays.values())

    def arrays_of(self, rows: Tree) -> tuple[np.ndarray, ...]:
        """The tape's, up to the sums."""
        return rows["obs"]["vector"], rows["obs"].get("mask", NOTHING), *self._read(rows)

    def aim_at(self, plan: Config) -> None:
        """Let the tape's next runs take the plan's options."""
        if plan is self._plan:
            return
        self._plan, auxiliary = plan, is_auxiliary(self._fields)
        is_decoupled = self._ewma or "logp_proximal" in self._fields
        self._values[:] = Settings(
            clip=plan.clip,
            kl_coef=plan.kl_coef,
            value_clip=math.inf if auxiliary or plan.value_clip is None else plan.value_clip,
            vf_coef=plan.vf_coef,
            entropy_weight=-plan.ent_coef,
            bound_coef=plan.bound_coef,
            clone_coef=plan.clone_coef,
            max_log_importance=_MAX_LOG_IMPORTANCE if is_decoupled else math.inf,
            has_surrogate=self._model.spec.config.policy_loss is None,
        )

    def _policy_phase_loss(self, ewma: bool) -> None:
        tape, forward, figure = self.tape, self._forward, self._figure
        proximal = behaviour = tape.load("logp")
        if ewma:
            proximal = Forward(self._model, tape, "proximal").logp
        elif "logp_proximal" in self._fields:
            proximal = tape.load("logp_proximal")
        read = forward.logp, proximal, behaviour, tape.load("advantage")
        figures = figure["loss_policy"], figure["approx_kl"], figure["clip_fraction"]
        d_logp = tape.new_gradient(forward.logp)
        tape.call(_surrogate, *read, self._weight, self._settings, *figures, d_logp)
        self._add_linear_term(forward.entropy, AT.entropy_weight, "entropy")
        if self._model.spec.config.value_loss:
            tape.copy(tape.constant(0), figure["loss_value"])
        elif EVERY_TARGET in self._fields:
            self._add_value_error(forward.values, "values", "loss_value", EVERY_TARGET)
        else:
            self._add_value_error(forward.value, "value", "loss_value")
        if self._model.spec.has_bound_loss:
            means = forward.means
            tape.call(_overshoot, means, self._weight, self._settings, tape.new_gradient(means))

    def _auxiliary_phase_loss(self) -> None:
        forward = self._forward
        self._add_linear_term(forward.clone_kl, AT.clone_coef, "loss_clone")
        self._add_value_error(forward.auxiliary_value, "target", "loss_auxiliary")
        self._add_value_error(forward.value, "target", "loss_value")

    def _add_value_error(self, value: Matrix, old: str, name: str, target: str = "target") -> None:
        tape, written = self.tape, (self._figure[name], self.tape.new_gradient(value))
        read = value, tape.load(target, value.width), tape.load(old, value.width)
        tape.call(_value_error, *read, self._weight, self._settings, *written)

    def _add_linear_term(self, x: Matrix, setting: int, name: str) -> None:
        """Adds x times that setting to the loss, and logs x."""
        written = self._figure[name], self.tape.new_gradient(x)
        factor = self._settings.columns(setting, setting + 1)
        self.tape.call(_linear_term, x, self._weight, factor, *written)


@Kernel
def _surrogate(
    rows: int,
    logp: Columns,
    proximal: Columns,
    behaviour: Columns,
    advantage: Columns,
    weight: Columns,
    settings: Scalars,
    figure: Columns,
    kl: Columns,
    beyond: Columns,
    d_logp: Columns,
) -> None:
    """decoupled_surrogate, plus the KL penalty. It is clipped_surrogate where the proximal policy
    is the behaviour policy and the importance has no cap."""
    clip, kl_coef = settings[0, AT.clip], settings[0, AT.kl_coef]
    for row in range(0, rows, LANES):
        gain, log_ratio = advantage[row, 0], logp[row, 0] - proximal[row, 0]
        ratio, bound = exp(log_ratio), where(gain >= 0, 1 + clip, 1 - clip)
        clipped = ((gain >= 0) & (ratio > bound)) | ((gain < 0) & (ratio < bound))
        least = logp[row, 0] - settings[0, AT.max_log_importance]
        older = where(behaviour[row, 0] < least, least, behaviour[row, 0])
        importance = exp(where(clipped, proximal[row, 0], logp[row, 0]) - older)
        gained = gain * importance * where(clipped, bound, 1)
        gained = where(settings[0, AT.has_surrogate] > 0, gained, 0)
        figure[row, 0] = 0.5 * kl_coef * log_ratio * log_ratio - gained
        d_logp[row, 0] = weight[row, 0] * (kl_coef * log_ratio - where(clipped, 0, gained))
        kl[row, 0] = where(ratio - 1 < log_ratio, 0, ratio - 1 - log_ratio)
        beyond[row, 0] = where(abs(ratio - 1) > clip, 1, 0)


@Kernel
def _value_error(
    rows: int,
    value: Columns,
    target: Columns,
    old: Columns,
    weight: Columns,
    settings: Scalars,
    figure: Columns,
    d_value: Columns,
) -> None:
    clip, vf_coef = settings[0, AT.value_clip], settings[0, AT.vf_coef]
    for row in range(0, rows, LANES):
        squares = lanes(0)
        for i in range(value.width):
            error, change = value[row, i] - target[row, i], value[row, i] - old[row, i]
            held = old[row, i] + where(change > 0, clip, -clip) - target[row, i]
            clipped = (abs(change) > clip) & (abs(held) > abs(error))
            squares += where(clipped, held * held, error * error)
            d_value[row, i] = weight[row, 0] * vf_coef * where(clipped, 0, 2 * error)
        figure[row, 0] = squares


@Kernel
def _overshoot(rows: int, means: Columns, weight: Columns, settings: Scalars, dx: Columns) -> None:
    """The derivative of Distribution.overshoot."""
    for i in range(means.width):
        for row in range(0, rows, LANES):
            beyond = means[row, i] - clamp(means[row, i], -1.0, 1.0)
            dx[row, i] = 2 * settings[0, AT.bound_coef] * weight[row, 0] * beyond


@Kernel
def _linear_term(
    rows: int, x: Columns, weight: Columns, factor: Scalars, figure: Columns, dx: Columns
) -> None:
    for row in range(0, rows, LANES):
        figure[row, 0], dx[row, 0] = x[row, 0], weight[row, 0] * factor[0, 0]


@Kernel
def _keep_valid(rows: int, importance: Columns, valid: Columns, weight: Columns) -> None:
    for row in range(0, rows, LANES):
        weight[row, 0] = importance[row, 0] * valid[row, 0]
