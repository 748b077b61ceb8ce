"""The torch backend for a language model, with its frozen start and the losses of groups."""

import copy
import zlib
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_mpi.base.streams import derived_seed
from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.learn.losses import Loss, Terms, approximate_kl, clipped_surrogate
from ppo_mpi.nets.torch_backend import Autograd, seeded
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text import hub
from ppo_mpi.tasks.text.model import (
    Completions,
    Decoder,
    TextPolicy,
    can_share_prompts,
    fitted,
    halve_frozen_layers,
    with_adapters,
)
from ppo_mpi.tasks.text.prompts import Prompt
from ppo_mpi.tasks.text.rewards import Rewards
from ppo_mpi.tasks.text.tokens import check_vocabulary, encode_prompts

# The log ratios of a long completion's tokens can add up to more than float32 can exponentiate.
_MAX_LOG_RATIO = 20.0


def load_models(
    config: Config, prompts: list[Prompt], rewards: Rewards, device: torch.device, pulse: Pulse
) -> tuple[Any, Any, list[Prompt]]:
    """Load the classifiers of `rewards`. Returns `lm`, its tokenizer, and the encoded prompts.

    The model's weights come last, so that no refusal waits for their download.
    """
    source = hub.Source("lm", str(config.lm), config.trust_remote_code, config.text_rules)
    context = hub.context_length(hub.load_config(source))
    tokenizer = hub.load_tokenizer(source)
    encoded = encode_prompts(prompts, tokenizer, config, context, pulse)
    rewards.load_classifiers(config, device, pulse)
    lm = hub.load_model("AutoModelForCausalLM", source)
    pulse.beats += 1
    check_vocabulary(encoded, lm)
    return lm, tokenizer, encoded


class TextBackend(Autograd[TextPolicy]):
    def __init__(
        self, lm: Any, stops: list[int], config: Config, device: torch.device, pulse: Pulse
    ) -> None:
        self.start_checksum = _checksum(lm)
        self._micro_batch_size, self._pulse = config.micro_batch_size, pulse
        # With LoRA, the starting model is this one with its adapters off.
        self._reference = None
        if config.lora_rank:
            with seeded(derived_seed(config.seed, "weights")):
                lm = with_adapters(lm, config.lora_rank)
        elif config.has_reference:
            frozen = copy.deepcopy(lm).requires_grad_(False)
            self._reference = TextPolicy(frozen, config.temperature, has_value=False).to(device)
        super().__init__(TextPolicy(lm, config.temperature, not config.has_groups), config, device)
        self.decoder = fitted(Decoder(self.module, stops, config.decode_batch_size, pulse))
        if config.has_groups:
            self.loss = GroupLoss(config, self.trained.values())
            shares = can_share_prompts(self.decoder)
            for policy in filter(None, (self.module, self._reference)):
                policy.shares_prompts = shares
        if config.precision == "bf16":
            halve_frozen_layers((self._reference or self.module).lm)

    def decode(self, prompts: list[np.ndarray], noise: np.ndarray) -> Completions:
        with self.autocast():
            return self.decoder.decode(prompts, noise.shape[1], noise)

    def reference_logp(self, rows: Tree) -> np.ndarray:
        """[rows, tokens]: the starting model's log-probabilities of the completions."""
        model, parts = self._reference or self.module, []
        adapters_off = nullcontext() if self._reference else self.module.lm.disable_adapter()
        with torch.no_grad(), self.autocast(), adapters_off:
            for batch in self._micro_batches(self.place(rows)):
                parts.append(model.assess(batch, entropy=False)["logp"].cpu().numpy())
                self._pulse.beats += 1
        return np.concatenate(parts)

    def training_logp(self, rows: Tree) -> np.ndarray:
        """[rows, tokens]: the present model's, as a training pass finds them."""
        with torch.no_grad(), self.autocast():
            return self.module.assess(self.place(rows), entropy=False)["logp"].cpu().numpy()

    def tensors(self) -> dict[str, np.ndarray]:
        """The trained ones alone."""
        trained = ((k, p) for k, p in self.module.named_parameters() if k in self.trained)
        return {name: parameter.detach().cpu().numpy() for name, parameter in trained}

    def _to_overwrite(self, total: Tensor) -> Tensor:
        """The sum itself: a copy would take a model's memory."""
        return total if total.device == self.device else super()._to_overwrite(total)

    def _micro_batches(self, rows: Tree) -> list[Tree]:
        if "group" in rows:  # a shuffled share has them apart, and each part would read the prompt
            order = rows["group"].argsort(stable=True)
            rows = tree_map(lambda tensor: tensor[order], rows)
        size = self._micro_batch_size
        starts = range(0, len(rows["action"]), size)
        return [tree_map(lambda tensor: tensor[at : at + size], rows) for at in starts]  # noqa: B023

    def _differentiate(
        self, batch: Tree, plan: Config, key: int
    ) -> tuple[list[torch.Tensor], list[str], torch.Tensor]:
        self._pulse.beats += 1
        return super()._differentiate(batch, plan, key)


def _checksum(lm: Any) -> int:
    total = 0
    for parameter in lm.parameters():
        total = zlib.crc32(parameter.detach().cpu().contiguous().numpy().data, total)
    return total


class GroupLoss(Loss):
    """The usual loss with no value to learn, as GRPO or RLOO completes it."""

    def __init__(self, config: Config, trained: Iterable[Tensor]) -> None:
        super().__init__(config, lambda batch: batch, trained)
        self._is_rloo = config.algo == "rloo"
        if self._is_rloo:
            self._replacing.setdefault("policy_loss", _sequence_surrogate)

    def __call__(self, batch: Tree, outputs: Tree, plan: Config) -> Terms:
        loss, figures = super().__call__(batch, outputs, replace(plan, vf_coef=0.0))
        del figures["loss_value"]
        if self._is_rloo:
            # A mean over completions, each with one ratio. A term for each token is averaged in it.
            clipped = _sequence_log_ratio(batch, outputs).expm1().abs() > plan.clip
            figures["clip_fraction"] = clipped.expand_as(loss)
            share = 1 / batch["valid"].sum(1, keepdim=True)
            figures = {name: figure * share for name, figure in figures.items()}
            # Each completion has one first token, so it counts as one sample.
            return loss * share, figures | {"samples": batch["first"]}
        # A mean over tokens. Each pays β·(e^d − d − 1), with d = log π_start − log π.
        if "logp_reference" in batch:
            kl = approximate_kl(batch["logp_reference"] - outputs["logp"])
            figures["loss_reference"] = batch["reference_kl_coef"][:, None] * kl
            loss = loss + figures["loss_reference"]
        return loss, figures


def _sequence_surrogate(batch: Tree, outputs: Tree) -> Tensor:
    return clipped_surrogate(_sequence_log_ratio(batch, outputs), batch["advantage"], batch["clip"])


def _sequence_log_ratio(batch: Tree, outputs: Tree) -> Tensor:
    """[rows, 1]. Both log-probabilities are 0 past a completion's end."""
    return (outputs["logp"] - batch["logp"]).sum(1, keepdim=True).clamp(max=_MAX_LOG_RATIO)
