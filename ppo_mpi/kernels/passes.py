"""The programs that a backend runs: to act, to infer, and to find a gradient."""

import math
from collections.abc import Collection
from operator import itemgetter

import numpy as np

from ppo_mpi.config.options import Config
from ppo_mpi.kernels import losses
from ppo_mpi.kernels.forward import Forward, Model
from ppo_mpi.kernels.layers.dense import add_column_sums
from ppo_mpi.kernels.program import Matrix, Program
from ppo_mpi.nets.backend import is_auxiliary

# What `ActorCritic.assess` gives a user's loss. A minibatch may bring "d_" and such a name: the
# gradient of that loss, which then joins that of the built-in one.
OUTPUTS = "params", "value", "auxiliary_value", "features", "logp", "entropy"
_MAX_LOG_IMPORTANCE = math.log(100.0)


def acting(model: Model, masked: bool, explores: bool) -> Program:
    """Its arrays are in the order of `driver.act`. Those that it does not need are empty."""
    tape, width = model.tape(1, masked), model.spec.codecs.action.width
    tape.array("noise", explores * width)
    tape.array("memory", model.graph.memory_size, per_item=True)
    forward = Forward(model, tape, acts=True)
    forward.choose(explores)
    for name in "action", "logp", "value":
        found = getattr(forward, name)
        tape.copy(found, tape.array(name, found.width))
    return tape.link()


def inferring(
    model: Model, steps: int, masked: bool, vector: str, names: tuple[str, ...]
) -> tuple[Program, list[int]]:
    """Its last arrays receive the named outputs, whose widths come with it."""
    tape = model.tape(steps, masked)
    forward = Forward(model, tape, vector)
    outputs = [getattr(forward, name) for name in names]
    for name, found in zip(names, outputs, strict=True):
        tape.copy(found, tape.array(f"new {name}", found.width))
    return tape.link(), [found.width for found in outputs]


class Learning:
    """For minibatches with these `fields`. Its last arrays are the loss sums and the gradient."""

    def __init__(
        self, model: Model, steps: int, masked: bool, fields: Collection[str], ewma: bool
    ) -> None:
        self._model, self._fields, self._ewma = model, fields, ewma
        self._tape = tape = model.tape(steps, masked)
        self._forward, self._settings = Forward(model, tape), np.zeros(7, np.float32)
        self._plan: Config | None = None
        auxiliary = is_auxiliary(fields)
        self.figures = losses.AUXILIARY_FIGURES if auxiliary else losses.POLICY_FIGURES
        figures = tape.columns(len(self.figures))
        self._figure = {name: figures.columns(i, i + 1) for i, name in enumerate(self.figures)}

        valid, weight = (tape.constant(1),) * 2
        if "importance" in fields:
            weight = tape.load("importance")
        if "valid" in fields:
            valid, importance = tape.load("valid", itemsize=1), weight
            tape.call(losses.keep_valid, importance, valid, weight := tape.columns(1))
        self._weighing = weight, Matrix(self._settings, len(self._settings), 0)
        if auxiliary:
            self._auxiliary_phase_loss()
        else:
            self._policy_phase_loss(ewma)
        for name in (name for name in OUTPUTS if f"d_{name}" in fields):
            output = getattr(self._forward, name)
            tape.copy(tape.array(f"d_{name}", output.width), tape.new_gradient(output))
        tape.call(add_column_sums, figures, valid, tape.sum("figures", figures.width))
        tape.backward()
        self.program = tape.link()
        # A minibatch's arrays, between the observations and the sums.
        self.read = itemgetter(*list(tape.arrays)[2:-2])

    def aim_at(self, plan: Config) -> None:
        if plan is self._plan:
            return
        self._plan, auxiliary = plan, is_auxiliary(self._fields)
        is_decoupled = self._ewma or "logp_proximal" in self._fields
        self._settings[:] = (
            *(plan.clip, plan.kl_coef, self._model.spec.config.policy_loss is None),
            _MAX_LOG_IMPORTANCE if is_decoupled else math.inf,
            math.inf if auxiliary or plan.value_clip is None else plan.value_clip,
            plan.vf_coef,
            plan.clone_coef if auxiliary else -plan.ent_coef,
        )

    def _policy_phase_loss(self, ewma: bool) -> None:
        tape, forward, figure = self._tape, self._forward, self._figure
        proximal = behaviour = tape.load("logp")
        if ewma:
            proximal = Forward(self._model, tape, "proximal").logp
        elif "logp_proximal" in self._fields:
            proximal = tape.load("logp_proximal")
        tape.call(
            losses.surrogate,
            *(forward.logp, proximal, behaviour, tape.load("advantage"), *self._weighing),
            *(figure["loss_policy"], figure["approx_kl"], figure["clip_fraction"]),
            tape.new_gradient(forward.logp),
        )
        self._linear_term(forward.entropy, "entropy")
        self._value_error(forward.value, tape.load("value"), "loss_value")

    def _auxiliary_phase_loss(self) -> None:
        forward, target = self._forward, self._tape.load("target")
        self._linear_term(forward.clone_kl, "loss_clone")
        self._value_error(forward.auxiliary_value, target, "loss_auxiliary")
        self._value_error(forward.value, target, "loss_value")

    def _value_error(self, value: Matrix, old: Matrix, name: str) -> None:
        tape, written = self._tape, (self._figure[name], self._tape.new_gradient(value))
        tape.call(losses.value_error, value, tape.load("target"), old, *self._weighing, *written)

    def _linear_term(self, x: Matrix, name: str) -> None:
        written = self._figure[name], self._tape.new_gradient(x)
        self._tape.call(losses.linear_term, x, *self._weighing, *written)
