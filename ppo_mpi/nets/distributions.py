"""One action distribution for every space: categorical choices, and a continuous part."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ppo_mpi.config.binding import load_bound
from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import Named
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.codecs import ActionCodec
from ppo_mpi.nets.network import LOG_STD_BOUNDS

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# Gauss-Hermite quadrature: E[f(z)] ≈ Σ weight·f(node), for a standard normal z.
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(16)
# Finite, so that 0 × log p stays 0 and gradients stay finite.
_ILLEGAL = -1e30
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
        factory, self._name, self._size = load_bound(named, "distribution"), name_of(named), size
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


_BUILT_IN: dict[Any, Any] = {"gaussian": Gaussian, "tanh": TanhGaussian, "beta": Beta}


class Distribution(nn.Module):
    """Its `params` are [..., P]: each choice's log-probabilities, then the family's params."""

    def __init__(self, action: ActionCodec, log_std: float, family: Named = "gaussian") -> None:
        super().__init__()
        self.sizes, self.logits, self.continuous = action.sizes, action.logits, action.continuous
        is_built_in = isinstance(family, str) and family in _BUILT_IN
        make = _BUILT_IN[family] if is_built_in else partial(UserDistribution, family)
        self.family: Gaussian | Beta | UserDistribution = make(action.continuous)
        self.outputs = action.logits + self.family.outputs
        deviations = action.continuous if isinstance(self.family, Gaussian) else 0
        self.log_std = nn.Parameter(torch.full((deviations,), log_std))
        starts = torch.tensor([0, *action.sizes], dtype=torch.int64).cumsum(0)[:-1]
        self.starts: Tensor
        self.register_buffer("starts", starts, persistent=False)

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        parts = []
        if self.logits:
            logits = outputs[..., : self.logits] if self.continuous else outputs
            logits = logits if mask is None else logits.masked_fill(~mask, _ILLEGAL)
            parts += [choice.log_softmax(-1) for choice in self._choices(logits)]
        if self.continuous:
            parts += self.family(self._rest(outputs), self.log_std)
        return _joined(parts)

    def sample(self, params: Tensor, noise: Tensor | None) -> Tensor:
        """The action for the noise of `ActionCodec.noise`; with None, the most likely one."""
        parts, logp = [], _columns(params, 0, self.logits)
        for index, choice in enumerate(self._choices(logp) if self.logits else ()):
            if noise is None:
                parts.append(choice.argmax(-1, keepdim=True).to(params.dtype))
            else:
                cumulative = choice.exp().cumsum(-1)
                drawn = _columns(noise, index, index + 1) * cumulative[..., -1:]
                passed = cumulative <= drawn
                parts.append(passed.sum(-1, keepdim=True, dtype=params.dtype))
        if self.continuous:
            draws = None if noise is None else noise[..., len(self.sizes) :]
            parts.append(self.family.sample(self._rest(params), draws))
        return _joined(parts)

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        parts = []
        if self.logits:
            chosen = _columns(action, 0, len(self.sizes)).long()
            parts.append(params.gather(-1, chosen + self.starts if len(self.sizes) > 1 else chosen))
        if self.continuous:
            parts.append(self.family.log_prob(self._rest(params), action[..., len(self.sizes) :]))
        terms = _joined(parts)
        return terms.sum(-1) if terms.shape[-1] > 1 else terms.squeeze(-1)

    def entropy(self, params: Tensor) -> Tensor:
        logp = _columns(params, 0, self.logits)
        parts = [-logp.exp() * logp] if self.logits else []
        parts += [self.family.entropy(self._rest(params))] if self.continuous else []
        return _joined(parts).sum(-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        """KL(old ‖ new)."""
        p, q = old[..., : self.logits], new[..., : self.logits]
        kl = (p.exp() * (p - q)).sum(-1)
        return (
            kl + self.family.kl(self._rest(old), self._rest(new)).sum(-1) if self.continuous else kl
        )

    def overshoot(self, params: Tensor) -> Tensor:
        """Σ (|mean| − 1)², over the Gaussian means that lie beyond ±1."""
        means = params[..., self.logits : self.logits + self.continuous]
        return (means.abs() - 1).clamp(min=0).square().sum(-1)

    def constrain(self) -> None:
        """Clipping hides a growing deviation from the reward, but not from the entropy bonus."""
        if len(self.log_std):
            self.log_std.data.clamp_(*LOG_STD_BOUNDS)

    def _rest(self, tensor: Tensor) -> Tensor:
        """The continuous part of outputs or params."""
        return _columns(tensor, self.logits, tensor.shape[-1])

    def _choices(self, logits: Tensor) -> tuple[Tensor, ...]:
        return logits.split_with_sizes(self.sizes, -1) if len(self.sizes) > 1 else (logits,)


def _columns(tensor: Tensor, start: int, stop: int) -> Tensor:
    # With a few rows, a needless view costs as much as real arithmetic.
    return tensor if stop - start == tensor.shape[-1] else tensor[..., start:stop]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
