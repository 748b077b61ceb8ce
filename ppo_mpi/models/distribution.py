"""One action distribution for every space: categorical choices, and a continuous part."""

import torch
from torch import Tensor, nn

from ppo_mpi.config import Named
from ppo_mpi.models.continuous import Gaussian, continuous_distribution
from ppo_mpi.spaces.actions import LOG_STD_BOUNDS, ActionCodec

# Finite, so that 0 × log p stays 0 and gradients stay finite.
_ILLEGAL = -1e30


class Distribution(nn.Module):
    """Its `params` are [..., P]: each choice's log-probabilities, then the family's params."""

    def __init__(self, action: ActionCodec, log_std: float, family: Named = "gaussian") -> None:
        super().__init__()
        self.sizes, self.logits, self.continuous = action.sizes, action.logits, action.continuous
        self.family = continuous_distribution(family, action.continuous)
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
