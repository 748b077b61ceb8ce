"""The fused backend for a run with a user's model, loss or optimiser.

The torch backend builds the modules and owns the flat vector. The kernels still do the network's
passes, on that same memory.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.kernels.backend import FusedBackend
from ppo_mpi.kernels.losses import OUTPUTS
from ppo_mpi.kernels.tracing import Attributes, Obstacle, structure, trace
from ppo_mpi.nets.backend import Sums, Update, Vector, is_auxiliary, lacks_proximal
from ppo_mpi.nets.network import Encoded, ModelSpec, graph_of, observations
from ppo_mpi.nets.torch_backend import TorchBackend, seeded

# A model may also read what is no attribute of its own, so it is traced again now and then.
_STEPS_BETWEEN_TRACES = 500


class UserCodeBackend(FusedBackend):
    def __init__(self, spec: ModelSpec) -> None:
        """Raises an Obstacle if the kernels cannot run the model."""
        self._torch = TorchBackend(spec)
        self.module, self._trained = self._torch.module, self._torch.trained
        self._obs, self._steps = observations(spec), count(1)
        self._encoded = self._traced() if spec.config.model else {}
        shapes = {name: tuple(tensor.shape) for name, tensor in self._trained.items()}
        graph = replace(graph_of(spec, self._encoded, self._obs), shapes=shapes)
        if spec.config.has_ewma:
            self._torch.load_vectors({"proximal": np.zeros(graph.size, np.float32)})
        super().__init__(spec, graph, self._torch.vectors())
        for buffer, row in zip(("obs_mean", "obs_scale"), self._model.normalizer, strict=True):
            getattr(self.module, buffer).data = torch.from_numpy(row)
        self._module_is_out, self.optimizer = True, self._torch.optimizer
        self._outputs = [name for name in OUTPUTS if getattr(graph, name, True)]

    def gradients(
        self, shares: Sequence[Tree], plan: Config, outs: Sequence[Vector], keys: Sequence[int]
    ) -> list[Sums]:
        if self._encoded:
            self._check_unchanged()
        if not self._spec.config.has_loss_hook or any(map(is_auxiliary, shares)):
            return super().gradients(shares, plan, outs, keys)
        each = zip(shares, outs, keys, strict=True)
        return [self._with_hooks(share, plan, out, key) for share, out, key in each]

    def apply(self, total: Vector, count: float, update: Update) -> float:
        if not self.optimizer:
            return super().apply(total, count, update)
        norm = self._torch.apply(total, count, update)
        if update.ewma_share:
            self._model.refresh("proximal")
        return norm

    def vectors(self) -> dict[str, np.ndarray]:
        return self._torch.vectors() if self.optimizer else super().vectors()

    def tensors(self) -> dict[str, np.ndarray]:
        return self._torch.tensors()

    def load_tensors(self, tensors: dict[str, np.ndarray]) -> None:
        self._torch.load_tensors(tensors)

    def check_against_autograd(self) -> None:
        """On random rows. The weights are moved meanwhile, since a zero would hide a fault."""
        rng, weights = np.random.default_rng(0), self.vectors()["weights"]
        start, shape = weights.copy(), (4, 3) if self._graph.memory_size else (12,)
        obs = rng.standard_normal((12, self._obs.width), np.float32)
        noise = self._spec.codecs.action.noise(rng, 1, 12)[0]
        action = self.act({"vector": obs}, noise, self.initial_memory(12), 0).action
        rows: Tree = {
            "obs": {"vector": obs.reshape(*shape, -1)},
            "action": action.reshape(*shape, -1),
        }
        if self._graph.memory_size:
            rows |= {"memory": self.initial_memory(4), "first": np.zeros(shape, bool)}
        rows |= dict.fromkeys(("logp", "value", "advantage", "target"), np.zeros(shape, np.float32))
        rows |= {f"d_{name}": rng.standard_normal(shape, np.float32) for name in ("logp", "value")}
        try:
            weights += 0.02 * rng.standard_normal(self.size, np.float32)
            super().gradients([rows], Config(vf_coef=0), [flat := np.empty_like(start)], [0])
            with torch.enable_grad():
                outputs = self.module.assess(batch := self._torch.place(rows))
                loss = outputs["logp"] * batch["d_logp"] + outputs["value"] * batch["d_value"]
                trained = list(self._trained.values())
                true = torch.autograd.grad(loss.sum(), trained, materialize_grads=True)
        finally:
            weights[:] = start
        for (name, found), expected in zip(self._graph.views(flat).items(), true, strict=True):
            allowed = 1e-3 * np.abs(found).max(initial=0) + 1e-5 * np.abs(flat).max()
            if not np.abs(found - expected.numpy()).max(initial=0) <= allowed:
                raise Obstacle(f"the gradient of {name} differs from autograd's")

    def _with_hooks(self, share: Tree, plan: Config, out: Any, key: int) -> Sums:
        """Torch differentiates the user's terms by the outputs, and the kernels go on."""
        if not share["target"].size:
            return super().gradients([share], plan, [out], [key])[0]
        given = share
        if lacks_proximal(share, plan):
            given = share | {"logp_proximal": self.infer(share, "logp", vector="proximal")["logp"]}
        # Into torch's own memory: its results change with the alignment of their inputs.
        batch, outputs = tree_map(_copied, (given, self.infer(given, *self._outputs)))
        inputs = {f"d_{name}": output.requires_grad_() for name, output in outputs.items()}
        try:
            with torch.enable_grad(), seeded(key):
                terms = self._torch.loss.user_terms(batch, outputs, plan)
                found = _gradients(terms, batch, inputs | self._trained)
        except RuntimeError:
            # A loss that differentiates the outputs by the weights needs torch's own graph of them.
            return self._torch.gradients([self._torch.place(share)], plan, [out], [key])[0]
        seeds = {name: found.pop(name).contiguous().numpy() for name in inputs if name in found}
        ((weight, sums),) = super().gradients([given | seeds], plan, [out], [key])
        for name, gradient in found.items():  # of a hook's own parameters, or of any that it reads
            out[self._graph.starts[name] :][: gradient.numel()] += gradient.numpy().ravel()
        for name, term in terms.items():
            real = term.detach()[batch["valid"]] if "valid" in batch else term.detach()
            sums[name] = sums.get(name, 0.0) + real.sum().item()
        return weight, sums

    def _traced(self) -> dict[str, Encoded]:
        names = {id(tensor): name for name, tensor in self._trained.items() if tensor.requires_grad}
        encoders = {name: getattr(self.module, name).encoder for name in self.module.spec.torsos}
        self._attributes = Attributes(*(m for e in encoders.values() for m in e.modules()))
        return {name: trace(encoder, self._obs, names) for name, encoder in encoders.items()}

    def _check_unchanged(self) -> None:
        is_due = next(self._steps) % _STEPS_BETWEEN_TRACES == 0
        is_frozen = not all(tensor.requires_grad for tensor in self._trained.values())
        if is_due or is_frozen or self._attributes.have_changed():
            try:
                for name, encoded in self._traced().items():
                    if structure(encoded) != structure(self._encoded[name]):
                        raise Obstacle("forward calls other functions than it did")
            except Obstacle as obstacle:
                raise UsageError(
                    f"The model changed after the fused kernels had traced it: {obstacle}. "
                    "To change a model as it trains, use --backend torch."
                ) from None


def _copied(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).clone()


def _gradients(
    terms: dict[str, Tensor], batch: Tree, inputs: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Of the terms' weighted sum, by those of the inputs that it depends on."""
    if not (trained := [term for term in terms.values() if term.requires_grad]):
        return {}
    weights = batch["importance"] if "importance" in batch else torch.ones_like(trained[0])
    weights = weights * batch["valid"] if "valid" in batch else weights
    found = torch.autograd.grad(
        trained, list(inputs.values()), [weights] * len(trained), allow_unused=True
    )
    return {name: g.to_dense() for name, g in zip(inputs, found, strict=True) if g is not None}
