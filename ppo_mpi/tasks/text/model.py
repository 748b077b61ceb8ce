"""A causal language model as a policy: a categorical head over its vocabulary, and a value."""

import inspect
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppo_mpi.base.trees import Tree
from ppo_mpi.errors import UsageError, import_extra
from ppo_mpi.nets.actor_critic import Assessor
from ppo_mpi.nets.products import FastProducts

# The value head reads features whose magnitudes add up to this. So an Adam step on it moves the
# value by at most about this many step sizes, whatever the model's width and activations.
_FEATURE_SUM = 100.0
# What the key-value cache is called depends on the architecture and the version of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Prediction(NamedTuple):
    log_probs: Tensor  # [positions, vocabulary]
    value: Tensor  # [positions]; 0 with no value head
    cache: Any


class TextPolicy(Assessor):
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
        log_probs, value, cache = self.read_on((slice(None), -1), tokens, mask, None)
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
