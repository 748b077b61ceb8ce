"""A causal language model as a policy: the pass that trains it, and batched decoding."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ppo_mpi.base.trees import Tree
from ppo_mpi.errors import TrainingError, UsageError, import_extra
from ppo_mpi.nets.actor_critic import Assessor
from ppo_mpi.nets.products import FastProducts
from ppo_mpi.nets.torch_backend import download
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text.tokens import right_padded

# The value head reads features whose magnitudes add up to this. So an Adam step on it moves the
# value by at most about this many step sizes, whatever the model's width and activations.
_FEATURE_SUM = 100.0
# What the key-value cache is called depends on the architecture and the version of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# Of `positions`: each row's last token.
_LAST = slice(None), -1


class Prediction(NamedTuple):
    log_probs: Tensor  # [positions, vocabulary]
    value: Tensor  # [positions]; 0 with no value head
    cache: Any


class TextPolicy(Assessor):
    """A categorical head over the vocabulary, and a value."""

    def __init__(self, lm: Any, temperature: float, has_value: bool = True) -> None:
        super().__init__()
        self.lm, self.temperature = lm, temperature
        head = lm.get_output_embeddings()
        if head is None:
            raise UsageError("The model has no output embeddings. Name a causal language model.")
        self.vocabulary, width = head.weight.shape
        self.value_weight = nn.Parameter(torch.zeros(width)) if has_value else None
        self.value_bias = nn.Parameter(torch.zeros(())) if has_value else None
        # Whether rows with the same prompt go on from one pass over it, through the cache.
        self.shares_prompts = False
        inner = lm.get_base_model() if hasattr(lm, "get_base_model") else lm
        self._takes = list(inspect.signature(inner.forward).parameters)

    @property
    def device(self) -> torch.device:
        return self.lm.get_output_embeddings().weight.device

    def forward(self, positions: Any, **inputs: Any) -> Prediction:
        """The next token's distribution at `positions`, an index into [rows, tokens].

        The vocabulary head can cost as much as the rest of the model, so it sees those positions
        alone. It is narrowed in place, which keeps whatever the model does to its logits.
        """
        head, seen = self.lm.get_output_embeddings(), []
        whole_head = head.forward

        def narrowed(hidden: Tensor) -> Tensor:
            seen.append(hidden[positions].float())
            # Logits can lie near −100, where bfloat16 has steps of 0.5.
            with torch.autocast(hidden.device.type, enabled=False):
                return whole_head(seen[0])[None]

        head.forward = narrowed
        try:
            with FastProducts():
                output = self.lm(**inputs)
        finally:
            del head.forward
        logits = output.logits.squeeze(0)
        logits = logits if self.temperature == 1 else logits / self.temperature
        value = seen[0].new_zeros(len(logits))
        if self.value_weight is not None and self.value_bias is not None:
            features = _FEATURE_SUM * nn.functional.normalize(seen[0], p=1)
            value = (features * self.value_weight).sum(1) + self.value_bias
        cache = next((item for name, item in output.items() if name in _CACHE_NAMES), None)
        return Prediction(logits.log_softmax(1), value, cache)

    def read_on(
        self, positions: Any, tokens: Tensor, mask: Tensor | None, cache: Any, cached: bool = True
    ) -> Prediction:
        """`tokens` follow those in the `cache`, if any. `mask` covers both, if there is padding."""
        inputs = {"input_ids": tokens, "use_cache": cached}
        if cache is not None:
            inputs[next((n for n in _CACHE_NAMES if n in self._takes), "past_key_values")] = cache
        if mask is not None:
            inputs["attention_mask"] = mask
            if "position_ids" in self._takes:
                inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        return self(positions, **inputs)

    def assess(self, batch: Tree, entropy: bool = True) -> Tree:
        """logp, value and entropy of each completion token, [rows, tokens]; 0 where not `valid`."""
        if self.shares_prompts:
            keys = torch.cat([batch["prompt_length"][:, None], batch["prompt"]], 1)
            distinct, source = keys.unique(dim=0, return_inverse=True)
            if len(distinct) < len(keys):
                return self._assess_shared(batch, distinct[:, 1:], distinct[:, 0], source, entropy)
        # Each completion follows its prompt directly. All padding comes after both, where a causal
        # model cannot see it.
        valid, action = batch["valid"], batch["action"]
        rows, steps = valid.nonzero(as_tuple=True)
        columns, taken = batch["prompt_length"][rows] + steps, action[rows, steps]
        width = int(columns.max()) + 1
        tokens = nn.functional.pad(batch["prompt"], (0, action.shape[1]))[:, :width]
        tokens[rows, columns] = taken
        found = self((rows, columns - 1), input_ids=tokens[:, :-1], use_cache=False)
        flat = _figures(found, taken, entropy)
        return {k: v.new_zeros(valid.shape).index_put((rows, steps), v) for k, v in flat.items()}

    def _assess_shared(
        self, batch: Tree, prompts: Tensor, lengths: Tensor, source: Tensor, entropy: bool
    ) -> Tree:
        """A pass over the distinct prompts, padded on the left, then one over the completions.

        Row i has the prompt `source[i]`. Gradients reach the first pass through the cache.
        """
        valid, action, width = batch["valid"], batch["action"], int(lengths.max())
        places = torch.arange(width, device=self.device) - (width - lengths[:, None])
        mask, tokens = (places >= 0).long(), prompts.gather(1, places.clamp(min=0))
        log_probs, value, cache = self.read_on(_LAST, tokens, mask, None)
        of_rows = Prediction(log_probs.index_select(0, source), value.index_select(0, source), None)
        first = _figures(of_rows, action[:, 0], entropy)
        found = {
            k: nn.functional.pad(v[:, None], (0, valid.shape[1] - 1)) for k, v in first.items()
        }
        rows, before = valid[:, 1:].nonzero(as_tuple=True)
        if len(rows) == 0:
            return found
        cache.reorder_cache(source)
        tokens = action[:, : int(before.max()) + 1]
        mask = nn.functional.pad(mask[source], (0, tokens.shape[1]), value=1)
        later = self.read_on((rows, before), tokens, mask, cache)
        flat = _figures(later, action[rows, before + 1], entropy)
        return {k: found[k].index_put((rows, before + 1), v) for k, v in flat.items()}


def _figures(found: Prediction, taken: Tensor, entropy: bool) -> dict[str, Tensor]:
    flat = {"logp": found.log_probs.gather(1, taken[:, None])[:, 0], "value": found.value}
    if entropy:
        finite = found.log_probs.clamp(min=-1e30)  # a model may ban a token with −∞
        flat["entropy"] = -(finite.exp() * finite).sum(1)
    return flat


def with_adapters(lm: Any, rank: int) -> Any:
    """LoRA on every linear layer but the vocabulary head. The model's own weights are frozen."""
    peft = import_extra("peft", "text", "lora_rank")
    settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*fan_in_fan_out")  # peft corrects it itself
        try:
            return peft.get_peft_model(lm, settings).eval()
        except ValueError as error:
            raise UsageError(
                f"peft cannot adapt this model ({error}). Use --lora-rank 0."
            ) from None


def halve_frozen_layers(model: Any) -> None:
    """Hold frozen linear layers in bfloat16, or autocast would convert them again at each call."""
    head = model.get_output_embeddings()
    for layer in model.modules():
        is_linear = isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"
        if is_linear and layer is not head and not layer.weight.requires_grad:
            layer.bfloat16()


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
    prompts, problem = ([11, 12, 13, 14], [15], [16]), None
    for cached, padded in (True, True), (True, False), (False, True), (False, False):
        trial = Decoder(policy, cached=cached, padded=padded)
        try:
            # The first trial tells which token to stop at, so that the second drops a row early.
            stop = int(_trial_rows(trial, prompts, 1)["action"][1, 0])
            batch = _trial_rows(replace(trial, stops=[stop]), prompts, 3)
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
    embeddings = policy.lm.get_input_embeddings()
    # Its gradient stands for those of the weights, which would take a model's memory each.
    shift = torch.zeros_like(embeddings.weight[0], requires_grad=True)
    results = []
    with embeddings.register_forward_hook(lambda *call: call[2] + shift), torch.enable_grad():
        try:
            policy.shares_prompts = True
            batch = _trial_rows(Decoder(policy), ([11, 12, 13], [15], [15]), 3)
            for policy.shares_prompts in True, False:
                logp = policy.assess(batch, entropy=False)["logp"]
                results.append(torch.autograd.grad(logp.sum(), shift)[0])
                if not (logp - batch["logp"]).abs().max() < 1e-3:
                    return False
        except Exception:  # a model's own code may raise anything
            return False
    return bool((results[0] - results[1]).norm() <= 1e-3 * results[1].norm())


def _trial_rows(decoder: Decoder, tokens: Sequence[list[int]], limit: int) -> Tree:
    """Three made-up prompts and their completions, as the training pass takes them."""
    prompts = [np.array(own) % decoder.policy.vocabulary for own in tokens]
    noise = np.linspace(0.5, 0.99, 9, dtype=np.float32).reshape(3, 3)
    rows = decoder.decode(prompts, limit, noise)._asdict() | right_padded(prompts)
    return {name: torch.tensor(array, device=decoder.policy.device) for name, array in rows.items()}


def _left_padded(prompts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(prompt) for prompt in prompts])
    mask = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate(prompts)
    return tokens, mask.astype(np.int64)
