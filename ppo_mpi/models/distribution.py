"""One action distribution for every space: independent categorical choices and a Gaussian."""

import math

import torch
from torch import Tensor, nn

from ppo_mpi.spaces.actions import LOG_STD_BOUNDS, ActionCodec

# Finite, so that 0 × log p stays 0 and gradients stay finite.
_ILLEGAL = -1e30
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution(nn.Module):
    """Its `params` are [..., P]: each choice's log-probabilities, the means, the log deviations."""

    def __init__(self, action: ActionCodec, log_std: float) -> None:
        super().__init__()
        self.sizes, self.logits, self.continuous = action.sizes, action.logits, action.continuous
        self.log_std = nn.Parameter(torch.full((action.continuous,), log_std))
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
            mean = outputs[..., self.logits :]
            parts += [mean, self.log_std.expand_as(mean)]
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
            _, mean, log_std = self._split(params)
            shift = 0 if noise is None else log_std.exp() * noise[..., len(self.sizes) :]
            parts.append(mean + shift)
        return _joined(parts)

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        parts = []
        if self.logits:
            chosen = _columns(action, 0, len(self.sizes)).long()
            parts.append(params.gather(-1, chosen + self.starts if len(self.sizes) > 1 else chosen))
        if self.continuous:
            _, mean, log_std = self._split(params)
            z = (action[..., len(self.sizes) :] - mean) * (-log_std).exp()
            parts.append(-0.5 * z.square() - log_std - _HALF_LOG_TWO_PI)
        terms = _joined(parts)
        return terms.sum(-1) if terms.shape[-1] > 1 else terms.squeeze(-1)

    def entropy(self, params: Tensor) -> Tensor:
        logp = _columns(params, 0, self.logits)
        parts = [-logp.exp() * logp] if self.logits else []
        parts += [self._split(params)[2] + (0.5 + _HALF_LOG_TWO_PI)] if self.continuous else []
        return _joined(parts).sum(-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        """KL(old ‖ new)."""
        (p, mean_p, log_p), (q, mean_q, log_q) = self._split(old), self._split(new)
        spread = ((2 * log_p).exp() + (mean_p - mean_q).square()) * (-2 * log_q).exp()
        return (p.exp() * (p - q)).sum(-1) + (log_q - log_p + 0.5 * spread - 0.5).sum(-1)

    def constrain(self) -> None:
        """Clipping hides a growing deviation from the reward, but not from the entropy bonus."""
        self.log_std.data.clamp_(*LOG_STD_BOUNDS)

    def _split(self, params: Tensor) -> tuple[Tensor, ...]:
        return params.split_with_sizes([self.logits, self.continuous, self.continuous], -1)

    def _choices(self, logits: Tensor) -> tuple[Tensor, ...]:
        return logits.split_with_sizes(self.sizes, -1) if len(self.sizes) > 1 else (logits,)


def _columns(tensor: Tensor, start: int, stop: int) -> Tensor:
    # With a few rows, a needless view costs as much as real arithmetic.
    return tensor if stop - start == tensor.shape[-1] else tensor[..., start:stop]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
