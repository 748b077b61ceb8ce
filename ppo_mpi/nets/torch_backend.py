"""The torch backend, for any model and device. It is the reference for the kernels.

`Autograd` learns, with any `Assessor`. `TorchBackend` also acts, with an `ActorCritic`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ppo_mpi.base.streams import KEY_STRIDE, borrowed_global_generators, derived_seed
from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.losses import Loss
from ppo_mpi.nets.actor_critic import ActorCritic, Assessor
from ppo_mpi.nets.backend import ADAM_BETAS, Acted, Slots, Sums, Update, Vector, lacks_proximal
from ppo_mpi.nets.codecs import Observations
from ppo_mpi.nets.devices import pick_device
from ppo_mpi.nets.layers import keep_recurrent_layers_from_cudnn, steps_at_once
from ppo_mpi.nets.network import ModelSpec, initial_tensors
from ppo_mpi.nets.user_modules import UserOptimizer, hook_modules

# Bounds the activations of a pass that needs no gradient.
_ROWS_AT_ONCE = 256
# Up to these sizes acting costs about the same however full a pass is: calls outweigh sums.
_MOST_ROWS, _MOST_PRODUCTS = 32, 2**20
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


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Float32 tensors as arrays. Every copy from a GPU waits for it, so they come in one."""
    if tensors[0].is_cpu:
        return [tensor.numpy() for tensor in tensors]
    joined = torch.cat([tensor.reshape(-1) for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]


def adam_for(device: torch.device) -> Callable[..., None]:
    """`plain_step`, or torch's one-pass kernel. That is private, so it must first pass a trial."""
    # At this step the kernel's own bias corrections are 1.
    fused: Callable[..., None] = partial(_fused_step, torch.tensor(1e9, device=device))
    start = torch.linspace(0.1, 2, 4 * 19, device=device).view(4, 19)
    expected, found = start.clone(), start.clone()
    plain_step(list(expected), 0.5, 0.1)
    try:
        fused(list(found), 0.5, 0.1)
    except (AttributeError, TypeError, RuntimeError):
        return plain_step
    return fused if torch.allclose(found, expected, rtol=1e-4, atol=1e-6) else plain_step


def plain_step(vectors: list[Tensor], size: float, epsilon: float) -> None:
    weights, gradient, mean, square = vectors
    mean.lerp_(gradient, 1 - ADAM_BETAS[0])
    square.lerp_(gradient.square(), 1 - ADAM_BETAS[1])
    weights.addcdiv_(mean, square.sqrt().add_(epsilon), value=-size)


def _fused_step(late: Tensor, vectors: list[Tensor], size: float, epsilon: float) -> None:
    # What torch.optim.Adam(fused=True) calls. Constructing that takes seconds.
    weights, gradient, mean, square = vectors
    torch._fused_adam_(
        *([weights], [gradient], [mean], [square], [], [late]),
        lr=size,
        beta1=ADAM_BETAS[0],
        beta2=ADAM_BETAS[1],
        weight_decay=0.0,
        eps=epsilon,
        amsgrad=False,
        maximize=False,
    )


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
        self.optimizer = None if config.optimizer == "adam" else UserOptimizer(config, named)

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

    def gradient(self, rows: Tree, plan: Config, out: Vector, key: int) -> Sums:
        """One share's part of `gradients`."""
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
        self, shares: Sequence[Tree], plan: Config, outs: Sequence[Vector], keys: Sequence[int]
    ) -> list[Sums]:
        each = zip(shares, outs, keys, strict=True)
        return [self.gradient(rows, plan, out[: self.size], key) for rows, out, key in each]

    def apply(self, total: Vector, count: float, update: Update) -> float:
        gradient = self._gradient.copy_(torch.as_tensor(total))
        norm = float(torch.linalg.vector_norm(gradient)) / count
        if not math.isfinite(norm):
            return norm
        gradient.mul_(min(1.0, update.max_norm / (norm + 1e-6)) / count)
        if self.optimizer:
            self.optimizer.step(self._views["gradient"], update)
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
        self._adam_step([weights, gradient, mean, square], step_size, epsilon)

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


class TorchBackend(Autograd[ActorCritic]):
    def __init__(self, spec: ModelSpec, host_rank: int = 0, shards: range | None = None) -> None:
        """`shards` are those whose environments come to `act_into` together, if they do."""
        config, has_images = spec.config, spec.codecs.observation.images
        device = pick_device(config.device, host_rank)
        with borrowed_global_generators(derived_seed(config.seed, "weights")):
            super().__init__(ActorCritic(spec), config, device, steps_at_once(spec))
        if not (spec.has_user_code or has_images):
            self.load_tensors(self.tensors() | initial_tensors(spec))
        # What `passes` needs to know of the rank's shards.
        self._layout = None
        if shards and config.shards > 1 and device.type == "cpu":
            most_rows = 0 if has_images else min(_MOST_ROWS, _MOST_PRODUCTS // self.size)
            self._layout = shards, config.shards, most_rows

    def initial_memory(self, count: int) -> np.ndarray | None:
        size = self.module.memory_size
        return np.zeros((count, size), np.float32) if size else None

    def act(
        self, obs: Observations, noise: np.ndarray | None, memory: np.ndarray | None, key: int
    ) -> Acted:
        module, copy = self.module, self._copy
        # Inference mode is quicker, but what a user's model caches under it cannot be trained on.
        with torch.no_grad() if self._draws else torch.inference_mode(), self._seeded(key):
            inputs = {name: copy(array) for name, array in obs.items()}
            with self.autocast():
                params, value, _, _, state = module(inputs, tree_map(copy, memory))
            distribution = module.distribution
            draws = None if noise is None else copy(noise)
            action = distribution.sample(params, draws)
            logp = distribution.log_prob(params, action)
            found = download([action, logp, value] + ([] if state is None else [state]))
        return Acted(found[0], found[1], found[2], None if state is None else found[3])

    def act_into(
        self, obs: Observations, noise: np.ndarray, memory: np.ndarray | None, key: int, out: Slots
    ) -> np.ndarray | None:
        if not self._layout:
            out[0][:], out[1][:], out[2][:], memory = self.act(obs, noise, memory, key)
            return memory
        following = None if memory is None else np.empty_like(memory)
        for fill, rows, places in passes(len(noise), *self._layout):
            filled = {name: array.take(fill, 0) for name, array in obs.items()}
            state = None if memory is None else memory.take(fill, 0)
            acted = self.act(filled, noise.take(fill, 0), state, key)
            for target, found in zip((*out, following), acted, strict=True):
                if target is not None and found is not None:
                    target[rows] = found.take(places, 0)
        return following

    def score(self, obs: Observations, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = {"obs": obs, "action": action, "target": action[:, 0]}
        found = self.infer(rows, "logp", "value")
        return found["logp"], found["value"]

    def set_normalizer(self, mean: np.ndarray, scale: np.ndarray) -> None:
        self.module.obs_mean.copy_(torch.as_tensor(mean))
        self.module.obs_scale.copy_(torch.as_tensor(scale))


class Pass(NamedTuple):
    """One call of the network that acts for several of a rank's shards."""

    fill: np.ndarray  # the row in each place
    rows: np.ndarray
    places: np.ndarray  # of those rows


@lru_cache(maxsize=8)
def passes(count: int, shards: range, all_shards: int, most_rows: int) -> list[Pass]:
    """For `count` rows among which `shards` take turns. A pass has room for one shard at least.

    A row's result in torch depends on the shape of its batch and on its place there, though not on
    the other rows' values. So, for the same bits on any rank count, shards form fixed groups, and a
    pass always has room for a whole group. The places of shards that live on other ranks are filled
    with any row, and their results dropped. A shard's place, and the size of its pass, follow from
    its index and its own rows alone.
    """
    fills: dict[tuple[int, int], np.ndarray] = {}
    for position, shard in enumerate(shards):
        rows = np.arange(position, count, len(shards))
        members = min(all_shards, max(1, most_rows // len(rows)))
        group, member = divmod(shard, members)
        fills.setdefault((group, len(rows)), np.full((members, len(rows)), -1))[member] = rows
    flat = [fill.ravel() for fill in fills.values()]
    return [Pass(fill, fill[fill >= 0], np.flatnonzero(fill >= 0)) for fill in flat]
