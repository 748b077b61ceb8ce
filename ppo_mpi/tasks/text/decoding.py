"""Batched decoding with the key-value cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_mpi.errors import TrainingError, UsageError
from ppo_mpi.nets.torch_backend import download
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text.model import Prediction, TextPolicy
from ppo_mpi.tasks.text.tokens import right_padded

_LAST = slice(None), -1


class Completions(NamedTuple):
    """Each is [prompts, limit], and 0 past a completion's end. Its stop token is part of it."""

    action: np.ndarray
    logp: np.ndarray
    value: np.ndarray
    valid: np.ndarray


@dataclass(frozen=True)
class Decoder:
    policy: TextPolicy
    stops: Sequence[int] = ()
    batch_size: int = 64
    pulse: Pulse = field(default_factory=Pulse)
    # Whether the model gives the right answers with a cache, and with prompts padded on the left.
    cached: bool = True
    padded: bool = True

    @torch.no_grad()
    def decode(
        self, prompts: Sequence[np.ndarray], limit: int, noise: np.ndarray | None = None
    ) -> Completions:
        """`noise` is [prompts, limit], uniform in (0, 1]. With none, decoding is greedy."""
        kinds = np.int64, np.float32, np.float32, bool
        found = Completions(*(np.zeros((len(prompts), limit), kind) for kind in kinds))
        # Like lengths go together, which leaves the least padding.
        by_length = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
        for _, alike in groupby(by_length, lambda row: 0 if self.padded else len(prompts[row])):
            rows = np.array(list(alike))
            for part in np.array_split(rows, -(-len(rows) // self.batch_size)):
                self._decode_into(found, part, [prompts[row] for row in part], noise)
        return found

    def _decode_into(
        self,
        found: Completions,
        rows: np.ndarray,
        prompts: list[np.ndarray],
        noise: np.ndarray | None,
    ) -> None:
        policy, device = self.policy, self.policy.device
        tokens, mask = (torch.tensor(array, device=device) for array in _left_padded(prompts))
        uniform = None if noise is None else torch.tensor(noise[rows], device=device)
        has_padding, cache = len(set(map(len, prompts))) > 1, None
        for step in range(found.action.shape[1]):
            if step == 0 and policy.shares_prompts:
                log_probs, value, cache = self._read_once(prompts, tokens, mask)
            else:
                unseen = tokens if cache is None else tokens[:, -1:]
                log_probs, value, cache = policy.read_on(
                    _LAST, unseen, mask if has_padding else None, cache, self.cached
                )
            cache = cache if self.cached else None
            chosen = draw(log_probs, None if uniform is None else uniform[:, step])
            # Every token id is a whole number in float32: no vocabulary nears 2^24.
            columns = download([chosen[:, 0].float(), log_probs.gather(1, chosen)[:, 0], value])
            if not np.isfinite(columns[1]).all():
                raise TrainingError("The model's logits are not finite: it diverged. Lower --lr.")
            for array, column in zip(found, columns, strict=False):
                array[rows, step] = column
            found.valid[rows, step] = True
            self.pulse.beats += 1

            tokens = torch.cat([tokens, chosen], 1)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            going_on = np.isin(found.action[rows, step], self.stops, invert=True).nonzero()[0]
            if len(going_on) == 0:
                return
            if len(going_on) < len(rows):
                kept = torch.from_numpy(going_on).to(device, non_blocking=True)
                rows, tokens, mask = rows[going_on], tokens[kept], mask[kept]
                uniform = None if uniform is None else uniform[kept]
                if cache is not None:
                    cache.reorder_cache(kept)

    def _read_once(self, prompts: list[np.ndarray], tokens: Tensor, mask: Tensor) -> Prediction:
        """Each distinct prompt goes through the model once, and its rows get copies."""
        numbers: dict[bytes, int] = {}
        source = [numbers.setdefault(prompt.tobytes(), len(numbers)) for prompt in prompts]
        firsts, copies = (
            torch.tensor(rows, device=tokens.device)
            for rows in (np.unique(source, return_index=True)[1], source)
        )
        log_probs, value, cache = self.policy.read_on(_LAST, tokens[firsts], mask[firsts], None)
        cache.reorder_cache(copies)
        return Prediction(log_probs[copies], value[copies], cache)


def draw(log_probs: Tensor, uniform: Tensor | None) -> Tensor:
    """[rows, 1]: the first token at which the cumulative probability reaches `uniform`."""
    if uniform is None:
        return log_probs.argmax(1, keepdim=True)
    cumulative = log_probs.exp().cumsum(1)
    reached = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:])
    return reached.clamp(max=log_probs.shape[1] - 1)


def fitted(decoder: Decoder) -> Decoder:
    """The fastest way of decoding whose log-probabilities equal those of the training pass.

    Architectures differ in how they treat a cache, a mask and positions, and some silently ignore
    one. A short trial finds out, where a list of architectures would go stale.
    """
    policy = TextPolicy(decoder.policy.lm, temperature=1.0).to(decoder.policy.device)
    prompts = [np.array(tokens) % policy.vocabulary for tokens in ([11, 12, 13, 14], [15], [16])]
    noise, problem = np.linspace(0.5, 0.99, 9, dtype=np.float32).reshape(3, 3), None
    for cached, padded in (True, True), (True, False), (False, True), (False, False):
        trial = Decoder(policy, cached=cached, padded=padded)
        try:
            # The first trial tells which token to stop at, so that the second drops a row early.
            stop = trial.decode(prompts, 1, noise).action[1, 0]
            found = replace(trial, stops=[stop]).decode(prompts, 3, noise)
            batch = found._asdict() | right_padded(prompts)
            batch = {k: torch.tensor(v, device=policy.device) for k, v in batch.items()}
            with torch.no_grad():
                error = (policy.assess(batch, entropy=False)["logp"] - batch["logp"]).abs().max()
        except Exception as failure:  # a model's own code may raise anything
            problem = failure
            continue
        if error < 1e-3:
            return replace(decoder, cached=cached, padded=padded)
        problem = None
    cause = f"it fails with {problem!r}" if problem else "its predictions depend on later tokens"
    raise UsageError(f"lm cannot decode: {cause}. Name a causal language model.") from problem


def can_share_prompts(decoder: Decoder) -> bool:
    """Whether going on from a prompt's cache gives the plain pass's results and gradient."""
    if not (decoder.cached and decoder.padded):
        return False
    policy = TextPolicy(decoder.policy.lm, temperature=1.0, has_value=False)
    prompts = [np.array(tokens) % policy.vocabulary for tokens in ([11, 12, 13], [15], [15])]
    noise = np.linspace(0.5, 0.99, 9, dtype=np.float32).reshape(3, 3)
    embeddings = policy.lm.get_input_embeddings()
    # Its gradient stands for those of the weights, which would take a model's memory each.
    shift = torch.zeros_like(embeddings.weight[0], requires_grad=True)
    results = []
    with embeddings.register_forward_hook(lambda *call: call[2] + shift), torch.enable_grad():
        try:
            policy.shares_prompts = True
            batch = Decoder(policy).decode(prompts, 3, noise)._asdict() | right_padded(prompts)
            batch = {name: torch.tensor(v, device=policy.device) for name, v in batch.items()}
            for policy.shares_prompts in True, False:
                logp = policy.assess(batch, entropy=False)["logp"]
                results.append(torch.autograd.grad(logp.sum(), shift)[0])
                if not (logp - batch["logp"]).abs().max() < 1e-3:
                    return False
        except Exception:  # a model's own code may raise anything
            return False
    return bool((results[0] - results[1]).norm() <= 1e-3 * results[1].norm())


def _left_padded(prompts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(prompt) for prompt in prompts])
    mask = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate(prompts)
    return tokens, mask.astype(np.int64)
