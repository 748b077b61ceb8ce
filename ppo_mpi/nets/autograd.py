"""Learning by autograd, on any model and device. It is the reference for the kernels."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import itemgetter
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ppo_mpi.base.streams import KEY_STRIDE
from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.loss_hooks import Loss
from ppo_mpi.nets.actor_critic import Assessor
from ppo_mpi.nets.backend import Update, Vector, lacks_proximal
from ppo_mpi.nets.devices import download, keep_recurrent_layers_from_cudnn
from ppo_mpi.nets.optimizers import UserOptimizer, adam_for
from ppo_mpi.nets.user_modules import hook_modules

# Bounds the activations of a pass that needs no gradient.
_ROWS_AT_ONCE = 256
# The count of real steps is summed with the figures, under a name that no loss term can have.
_WEIGHT = "samples"

M = TypeVar("M", bound=Assessor)


@contextmanager
def seeded(key: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generator, and afterwards give the process its own stream back."""
    generator = torch.default_generator
    if device is not None and device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
    before = generator.get_state()
    generator.manual_seed(key)
    try:
        yield
    finally:
        generator.set_state(before)


class Autograd(Generic[M]):
    """A Trainable."""

    def __init__(
        self, module: M, config: Config, device: torch.device, steps_at_once: int | None = None
    ) -> None:
        self.module, self.device = module.to(device), device
        self._steps_at_once = steps_at_once
        self._bf16 = config.precision == "bf16"
        users = config.model or config.has_loss_hook
        self._draws = bool(users) or not config.has_log_std
        # Hooks' parameters follow the network's in the flat vector.
        owners = nn.ModuleDict(
            {"network": module} | (hook_modules(config) if config.has_loss_hook else {})
        )
        every = owners.to(device).named_parameters()
        named: dict[str, Tensor] = {
            n.removeprefix("network."): p for n, p in every if p.requires_grad
        }
        self.trained, self._trained = named, list(named.values())
        self.loss = Loss(config, module.as_user_sees, self._trained)
        if device.type == "cuda":
            keep_recurrent_layers_from_cudnn(owners)
        if any(p.dtype != torch.float32 for p in self._trained):
            raise UsageError(
                "The trained parameters of a model or hook must be float32. Call .float() on it."
            )
        weights = torch.cat([p.detach().reshape(-1) for p in self._trained])
        self.size = len(weights)
        self._vectors, self._gradient = {"weights": weights}, torch.zeros_like(weights)
        self._views = {"weights": self._split(weights), "gradient": self._split(self._gradient)}
        self._view("weights")
        self._adam_step = adam_for(device)
        self._optimizer = None
        if config.optimizer != "adam":
            self._optimizer = UserOptimizer(config, named)
        self.notices = self._optimizer.notices if self._optimizer else []

    def infer(self, rows: Tree, *names: str) -> dict[str, np.ndarray]:
        """Entries of the module's `assess`, for any number of rows."""
        if not len(rows["target"]):  # many modules cannot take an empty batch
            blank = tree_map(lambda array: np.zeros((1, *array.shape[1:]), array.dtype), rows)
            return {name: array[:0] for name, array in self.infer(blank, *names).items()}
        parts, step = [], max(1, _ROWS_AT_ONCE // math.prod(rows["target"].shape[1:]))
        for start in range(0, len(rows["target"]), step):
            batch = tree_map(lambda array: self._copy(array[start : start + step]), rows)  # noqa: B023
            with torch.no_grad(), self._seeded(start), self.autocast():
                outputs = self.module.assess(batch)
            parts.append(download([outputs[name] for name in names]))
        return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))

    def place(self, rows: Tree) -> Tree:
        return tree_map(lambda array: torch.from_numpy(array).to(self.device), rows)

    def gradient(
        self, rows: Tree, plan: Config, out: Vector, key: int
    ) -> tuple[float, dict[str, float]]:
        total = torch.as_tensor(out)
        for index, part in enumerate(self._micro_batches(rows)):
            part_key = key + index * KEY_STRIDE
            gradients, names, part_sums = self._differentiate(part, plan, part_key)
            if index == 0:
                torch.cat([gradient.reshape(-1) for gradient in gradients], out=total)
                sums = part_sums
            else:
                for view, gradient in zip(self._split(total), gradients, strict=True):
                    view.add_(gradient)
                sums = sums.double() + part_sums
            del gradients
        figures = dict(zip(names, sums.tolist(), strict=True))
        return figures.pop(_WEIGHT, rows["target"].numel()), figures

    def gradients(
        self,
        shares: Sequence[Tree],
        plan: Config,
        outs: Sequence[Vector],
        keys: Sequence[int],
    ) -> list[tuple[float, dict[str, float]]]:
        each = zip(shares, outs, keys, strict=True)
        return [self.gradient(rows, plan, out[: self.size], key) for rows, out, key in each]

    def apply(self, total: Vector, count: float, update: Update) -> float:
        gradient = self._gradient.copy_(torch.as_tensor(total))
        norm = float(torch.linalg.vector_norm(gradient)) / count
        if not math.isfinite(norm):
            return norm
        gradient.mul_(min(1.0, update.max_norm / (norm + 1e-6)) / count)
        if self._optimizer:
            self._optimizer.step(self._views["gradient"], update)
        else:
            self._adam(gradient, update)
        self.module.constrain()
        if update.ewma_share:
            self._vector("proximal").lerp_(self._vectors["weights"], update.ewma_share)
        return norm

    def vectors(self) -> dict[str, np.ndarray]:
        return {name: vector.cpu().numpy() for name, vector in self._vectors.items()}

    def load_vectors(self, vectors: dict[str, np.ndarray]) -> None:
        for name, vector in vectors.items():
            self._vector(name).copy_(torch.as_tensor(vector))

    def optimizer_state(self) -> dict[str, object]:
        return self._optimizer.state_dict() if self._optimizer else {}

    def load_optimizer_state(self, state: dict[str, object]) -> None:
        if self._optimizer:
            self._optimizer.load_state_dict(state)

    def tensors(self) -> dict[str, np.ndarray]:
        return {name: t.cpu().numpy() for name, t in self.module.state_dict().items()}

    def load_tensors(self, tensors: dict[str, np.ndarray]) -> None:
        self.module.load_state_dict({name: torch.tensor(a) for name, a in tensors.items()})

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self._bf16 else nullcontext()

    def _adam(self, gradient: Tensor, update: Update) -> None:
        weights, (step_size, epsilon) = self._vectors["weights"], update.bias_corrected()
        mean, square = (self._vector(f"{update.phase}_{name}") for name in ("mean", "square"))
        if update.weight_decay:
            weights.mul_(1 - update.lr * update.weight_decay)
        self._adam_step(weights, gradient, mean, square, step_size, epsilon)

    def _micro_batches(self, rows: Tree) -> list[Tree]:
        """The parts of a share that go through the network at once."""
        target = rows["target"]
        count = math.ceil(target.numel() / (self._steps_at_once or target.numel()))
        if count == 1:
            return [rows]
        size = math.ceil(len(target) / count)
        starts = range(0, len(target), size)
        return [tree_map(itemgetter(slice(start, start + size)), rows) for start in starts]

    def _differentiate(
        self, batch: Tree, plan: Config, key: int
    ) -> tuple[list[Tensor], list[str], Tensor]:
        """Each parameter's gradient, and the names and sums of the logged figures."""
        if lacks_proximal(batch, plan):
            self._view("proximal")
            try:
                with torch.no_grad(), self._seeded(key), self.autocast():
                    batch = batch | {"logp_proximal": self.module.assess(batch)["logp"]}
            finally:
                self._view("weights")
        with torch.enable_grad(), self._seeded(key):
            with self.autocast():
                outputs = self.module.assess(batch)
            loss, figures = self.loss(batch, outputs, plan)
            loss = loss * batch["importance"] if "importance" in batch else loss
            if "valid" in batch:  # selecting rows instead would wait for a GPU
                loss = loss.where(batch["valid"], 0)
                figures.setdefault(_WEIGHT, batch["valid"])
            found = torch.autograd.grad(loss.sum(), self._trained, allow_unused=True)
        with torch.no_grad():
            logged = torch.stack(list(figures.values()))
            logged = logged.where(batch["valid"], 0) if "valid" in batch else logged
        gradients = [
            torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            for parameter, gradient in zip(self._trained, found, strict=True)
        ]
        return gradients, list(figures), logged.flatten(1).sum(1)

    def _seeded(self, key: int) -> AbstractContextManager[None]:
        return seeded(key, self.device) if self._draws else nullcontext()

    def _copy(self, array: np.ndarray) -> Tensor:
        # Always into torch's own memory: its results change with the alignment of their inputs.
        return torch.from_numpy(array).to(self.device, non_blocking=True, copy=True)

    def _vector(self, name: str) -> Tensor:
        if name not in self._vectors:
            self._vectors[name] = torch.zeros_like(self._gradient)
            self._views[name] = self._split(self._vectors[name])
        return self._vectors[name]

    def _split(self, vector: Tensor) -> list[Tensor]:
        pieces = vector.split([p.numel() for p in self._trained])
        return [piece.view(p.shape) for piece, p in zip(pieces, self._trained, strict=True)]

    def _view(self, name: str) -> None:
        for parameter, view in zip(self._trained, self._views[name], strict=True):
            parameter.data = view
