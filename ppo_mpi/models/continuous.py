"""Distributions of continuous actions, in whose units ±1 are the bounds.

`params` and `action` are [..., n]. Log-probabilities, entropies and KLs are terms to be added up
over the last axis.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ppo_mpi.config import Named
from ppo_mpi.errors import UsageError
from ppo_mpi.options.naming import check_signature, load_named, name_of

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# Gauss-Hermite quadrature: E[f(z)] ≈ Σ weight·f(node), for a standard normal z.
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(16)
# Samples stay this far inside the bounds, at which a Beta's density is 0.
_BETA_MARGIN = 1e-6


class Gaussian(nn.Module):
    """`params` are the means, then the log deviations."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.outputs = size

    def forward(self, outputs: Tensor, log_std: Tensor) -> list[Tensor]:
        return [outputs, log_std.expand_as(outputs)]

    def sample(self, params: Tensor, noise: Tensor | None) -> Tensor:
        mean, log_std = params.chunk(2, -1)
        return mean + (0 if noise is None else log_std.exp() * noise)

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        mean, log_std = params.chunk(2, -1)
        z = (action - mean) * (-log_std).exp()
        return -0.5 * z.square() - log_std - _HALF_LOG_TWO_PI

    def entropy(self, params: Tensor) -> Tensor:
        return params[..., self.outputs :] + (0.5 + _HALF_LOG_TWO_PI)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        (mean_p, log_p), (mean_q, log_q) = old.chunk(2, -1), new.chunk(2, -1)
        spread = ((2 * log_p).exp() + (mean_p - mean_q).square()) * (-2 * log_q).exp()
        return log_q - log_p + 0.5 * spread - 0.5


class TanhGaussian(Gaussian):
    """The density of tanh(u). The stored action is u, which float32 could not recover from that."""

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        return super().log_prob(params, action) - _log_slope_of_tanh(action)

    def entropy(self, params: Tensor) -> Tensor:
        mean, log_std = params[..., None].chunk(2, -2)
        slopes = _log_slope_of_tanh(mean + log_std.exp() * params.new_tensor(_NODES))
        return super().entropy(params) + (
            slopes * params.new_tensor(_WEIGHTS / _WEIGHTS.sum())
        ).sum(-1)


def _log_slope_of_tanh(u: Tensor) -> Tensor:
    """log(1 − tanh² u), without the cancellation."""
    return 2 * (math.log(2) - u - softplus(-2 * u))


class Beta(nn.Module):
    """2·Beta(α, β) − 1. `params` are the αs, then the βs, all above 1 so that it has one peak."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.outputs = 2 * size

    def forward(self, outputs: Tensor, log_std: Tensor) -> list[Tensor]:
        return [1 + softplus(outputs)]

    def sample(self, params: Tensor, noise: Tensor | None) -> Tensor:
        """It draws from torch's generator. With no noise it gives the mean."""
        if noise is None:
            alpha, beta = params.chunk(2, -1)
            return (alpha - beta) / (alpha + beta)
        return (2 * self._unit(params).sample() - 1).clamp(_BETA_MARGIN - 1, 1 - _BETA_MARGIN)

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        inside = action.clamp(_BETA_MARGIN - 1, 1 - _BETA_MARGIN)
        return self._unit(params).log_prob((inside + 1) / 2) - math.log(2)

    def entropy(self, params: Tensor) -> Tensor:
        return self._unit(params).entropy() + math.log(2)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return torch.distributions.kl_divergence(self._unit(old), self._unit(new))

    def _unit(self, params: Tensor) -> torch.distributions.Beta:
        alpha, beta = params.chunk(2, -1)
        return torch.distributions.Beta(alpha, beta, validate_args=False)


class UserDistribution(nn.Module):
    """A user's `Class(size)`: a module with `outputs`, `forward` and `distribution`."""

    def __init__(self, named: Named, size: int) -> None:
        super().__init__()
        factory, self._name, self._size = load_named(named, "distribution"), name_of(named), size
        check_signature(factory, "distribution", "size")
        self.own: Any = None if isinstance(factory, nn.Module) else factory(size)
        has_parts = all(hasattr(self.own, name) for name in ("outputs", "distribution"))
        if not (isinstance(self.own, nn.Module) and has_parts):
            raise self._refusal(
                "must be a torch.nn.Module class of `size`, with a count `outputs`, a "
                "forward(outputs) that returns params, and distribution(params)"
            )
        self.outputs: int = self.own.outputs  # type: ignore[assignment]
        with torch.no_grad():
            self._try_out()

    def forward(self, outputs: Tensor, log_std: Tensor) -> list[Tensor]:
        return [self.own(outputs)]

    def sample(self, params: Tensor, noise: Tensor | None) -> Tensor:
        found = self._of(params)
        if noise is None:
            return found.mode
        action = found.sample()
        is_sound = action.isfinite().all() and found.log_prob(action).isfinite().all()
        if not is_sound and params.isfinite().all():
            raise self._refusal(
                f"drew an action, or gave it a log-probability, that is not finite. "
                f"Both must be, in all of [batch, {self._size}]"
            )
        return action

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        return _as_terms(self._of(params).log_prob(action), params)

    def entropy(self, params: Tensor) -> Tensor:
        return _as_terms(self._of(params).entropy(), params)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return _as_terms(torch.distributions.kl_divergence(*map(self._of, (old, new))), new)

    def _of(self, params: Tensor) -> torch.distributions.Distribution:
        # Torch's checks of the arguments branch on their values, which no export can.
        before = torch.distributions.Distribution._validate_args
        torch.distributions.Distribution.set_default_validate_args(False)
        try:
            return self.own.distribution(params)
        finally:
            torch.distributions.Distribution.set_default_validate_args(before)

    def _try_out(self) -> None:
        rows, size = self._size + 2, self._size  # unlike any other axis
        params = self.own(torch.zeros(rows, self.outputs))
        if not (torch.is_tensor(params) and params.ndim == 2 and len(params) == rows):
            raise self._refusal(
                f"must turn outputs [batch, {self.outputs}] into a tensor [batch, any]"
            )
        found = self._of(params)
        try:
            action = found.sample()
            shapes = {"sample": action.shape, "mode": found.mode.shape}
            terms = {"log_prob": found.log_prob(action).shape, "entropy": found.entropy().shape}
        except (NotImplementedError, AttributeError) as error:
            raise self._refusal("needs sample, mode, log_prob and entropy") from error
        for name, shape in (shapes | terms).items():
            if shape != (rows, size) and not (name in terms and shape == (rows,)):
                raise self._refusal(
                    f"gives {name} the shape {list(shape)} for a batch of {rows}. "
                    f"It must be [batch, {size}]"
                )

    def _refusal(self, fault: str) -> UsageError:
        return UsageError(f"distribution={self._name} {fault}.")


def _as_terms(values: Tensor, params: Tensor) -> Tensor:
    return values if values.ndim == params.ndim else values[..., None]


Continuous = Gaussian | Beta | UserDistribution
_BUILT_IN: dict[str, type[Gaussian | Beta]] = {
    "gaussian": Gaussian,
    "tanh": TanhGaussian,
    "beta": Beta,
}


def continuous_distribution(named: Named, size: int) -> Continuous:
    if isinstance(named, str) and named in _BUILT_IN:
        return _BUILT_IN[named](size)
    return UserDistribution(named, size)
