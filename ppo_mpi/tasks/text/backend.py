"""The torch backend for a language model, with the frozen model that it started as."""

import copy
import zlib
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from ppo_mpi.base.streams import derived_seed
from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.nets.torch_backend import Autograd, seeded
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text.decoding import Completions, Decoder, can_share_prompts, fitted
from ppo_mpi.tasks.text.group_loss import group_loss
from ppo_mpi.tasks.text.model import TextPolicy, halve_frozen_layers, with_adapters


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
            self.loss = group_loss(config, self.trained.values())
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
        trained = ((k, p) for k, p in self.module.named_parameters() if p.requires_grad)
        return {name: parameter.detach().cpu().numpy() for name, parameter in trained}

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
