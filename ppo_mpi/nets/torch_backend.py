"""The torch backend, for any model and device. It is the reference for the kernels.

`Autograd` learns, with any `Assessor`. `TorchBackend` also acts, with an `ActorCritic`.
"""

import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ppo_mpi.base.generators import Generators
from ppo_mpi.base.streams import KEY_STRIDE, borrowed_global_generators, derived_seed
from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.losses import Loss
from ppo_mpi.nets.actor_critic import ActorCritic, Assessor
from ppo_mpi.nets.backend import (
    ADAM_BETAS,
    Acted,
    Number,
    Slots,
    Sums,
    Update,
    Vector,
    lacks_proximal,
)
from ppo_mpi.nets.codecs import Observations
from ppo_mpi.nets.devices import pick_device
from ppo_mpi.nets.flat import FlatWeights, Places
from ppo_mpi.nets.layers import keep_recurrent_layers_from_cudnn, steps_at_once
from ppo_mpi.nets.model_edits import ModelEdits
from ppo_mpi.nets.network import ModelSpec, initial_tensors
from ppo_mpi.nets.probes import draws_beyond_torch
from ppo_mpi.nets.soap import Soap
from ppo_mpi.nets.user_modules import UserOptimizer, hooks_for

# These bound the activations of a pass that needs no gradient; the second for vectors on a GPU.
_ROWS_AT_ONCE, _ROWS_ON_A_GPU = 256, 2**15
# Up to these sizes acting costs about the same however full a pass is: calls outweigh sums.
_MOST_ROWS, _MOST_PRODUCTS = 32, 2**20
# The count of real steps is summed with the figures, under a name that no loss term can have.
_WEIGHT = "samples"
_NUMBER = re.compile(r"[\d.]+")
_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.RReLU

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


def seed_of(key: int) -> int:
    """Generators read only 32 bits of a seed, so the key is hashed."""
    return zlib.crc32(key.to_bytes(16))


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


def _fused_step(
    late: Tensor, vectors: list[Tensor], size: float, epsilon: float, skips: Tensor | None = None
) -> None:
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
        found_inf=skips,
    )


class Autograd(Generic[M]):
    """A Trainable."""

    def __init__(
        self, module: M, config: Config, device: torch.device, steps_at_once: int | None = None
    ) -> None:
        self.module, self.device = module.to(device), device
        self._steps_at_once, self._rows_at_once = steps_at_once, _ROWS_AT_ONCE
        self._bf16 = config.precision == "bf16"
        # Users' code may draw from any of the global generators.
        self.generators = Generators(0) if config.model or config.has_loss_hook else None
        self._has_users_weights = bool(self.generators) or config.has_user_distribution
        # Whether the network itself may draw from torch's.
        self._always_draws = self._draws = bool(config.model) or not config.has_log_std
        # Hooks' parameters follow the network's in the flat vector.
        self.hooks = hooks_for(config, device)
        owners = nn.ModuleDict({"network": module} | self.hooks)
        if device.type == "cuda":
            keep_recurrent_layers_from_cudnn(owners)
        self.flat = FlatWeights(owners, device)
        self.trained, self._edits = self.flat.trained, ModelEdits(module, self.flat)
        self.loss = Loss(config, module.as_user_sees, self.trained.values())
        self.size = len(self.flat.vectors["weights"])
        self._gradient: Tensor | None = None
        self._adam_step = adam_for(device)
        self.optimizer: UserOptimizer | Soap | None = None
        if config.has_own_optimizer:
            self.optimizer = UserOptimizer(config, self.trained)
        elif config.optimizer == "soap":
            self.optimizer = Soap(
                self.flat.layout, np.array if device.type == "cpu" else self._copy
            )

    def follow(self) -> bool:
        self._refit(self.flat.follow())
        self.loss.look_again()
        self._draws = self._always_draws or any(
            layer.training and isinstance(layer, _DROPOUTS) for layer in self.module.modules()
        )
        return False

    def state_dict(self) -> dict[str, Any]:
        layout = {"layout": self._shapes_by_name()} if self._has_users_weights else {}
        return self._edits.state_dict() | layout

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._refit(self._edits.load_state_dict(state))
        self.follow()
        saved, present = state.get("layout", []), self._shapes_by_name()
        kept = [name for name, _ in saved if name in self.trained]
        is_in_order = kept == [name for name in self.trained if name in kept]
        for (name, shape), (own, own_shape) in zip(saved, present, strict=False):
            # A new name is harmless. So are new numbers, which any layer with no weights brings.
            is_renumbered = is_in_order and _NUMBER.sub("", name) == _NUMBER.sub("", own)
            if shape != own_shape or (name != own and name in kept and not is_renumbered):
                raise UsageError(
                    f"Where the checkpoint has {name}, of {shape}, the network now has {own}, of "
                    f"{own_shape}. Resume with the run's own model, hooks and environment."
                )

    def _shapes_by_name(self) -> list[tuple[str, list[int]]]:
        """Users' code may be edited between jobs, and the flat vector names nothing."""
        return [(name, list(tensor.shape)) for name, tensor in self.trained.items()]

    def infer(self, rows: Tree, *names: str) -> dict[str, np.ndarray]:
        """Entries of the module's `assess`, for any number of rows."""
        if not len(rows["target"]):  # many modules cannot take an empty batch
            blank = tree_map(lambda array: np.zeros((1, *array.shape[1:]), array.dtype), rows)
            return {name: array[:0] for name, array in self.infer(blank, *names).items()}
        parts, step = [], max(1, self._rows_at_once // math.prod(rows["target"].shape[1:]))
        for start in range(0, len(rows["target"]), step):
            batch = self.copied(tree_map(itemgetter(slice(start, start + step)), rows))
            with torch.no_grad(), self.drawing(start), self.autocast():
                outputs = self.module.assess(batch)
            parts.append([outputs[name] for name in names])
        whole = list(map(torch.cat, zip(*parts, strict=True)))
        return dict(zip(names, download(whole), strict=True))

    def place(self, rows: Tree) -> Tree:
        return tree_map(lambda array: torch.as_tensor(array).to(self.device), rows)

    def copied(self, rows: Tree) -> Tree:
        return tree_map(self._copy, rows)

    def gradient(self, rows: Tree, plan: Config, out: Vector, key: int) -> Sums:
        """One share's part of `gradients`."""
        total = torch.as_tensor(out)
        for index, part in enumerate(self._micro_batches(rows)):
            part_key = key + index * KEY_STRIDE
            gradients, names, part_sums = self._differentiate(part, plan, part_key)
            if index == 0:
                self.flat.join(gradients, total)
                sums = part_sums
            else:
                for view, gradient in zip(self.flat.split(total), gradients, strict=True):
                    view.add_(gradient)
                sums = sums.double() + part_sums
            del gradients
        figures = dict(zip(names, sums.tolist() if sums.is_cpu else sums, strict=True))
        return figures.pop(_WEIGHT, rows["target"].numel()), figures

    def gradients(
        self, shares: Sequence[Tree], plan: Config, outs: Sequence[Vector], keys: Sequence[int]
    ) -> list[Sums]:
        each = zip(shares, outs, keys, strict=True)
        return [self.gradient(rows, plan, out[: self.size], key) for rows, out, key in each]

    def apply(self, total: Vector, count: Number, update: Update) -> Number:
        gradient = self._to_overwrite(torch.as_tensor(total))
        norm: Number = torch.linalg.vector_norm(gradient)
        # SOAP and torch's own Adam kernel can skip a step without the host's knowing.
        can_skip = isinstance(self.optimizer, Soap) or not (
            self.optimizer or self._adam_step is plain_step
        )
        if gradient.is_cpu or not can_skip:
            norm, count, skips = float(norm) / float(count), float(count), None
            if not math.isfinite(norm):
                return norm
            gradient.mul_(min(1.0, update.max_norm / (norm + 1e-6)) / count)
        else:
            norm, skips = norm / count, (~(norm / count).isfinite()).float()
            gradient.mul_((update.max_norm / (norm + 1e-6)).clamp(max=1) / count)
        if isinstance(self.optimizer, Soap):
            vectors = gradient, *map(self.flat.vector, ("weights", f"{update.phase}_square"))
            if skips is not None:
                gradient.masked_fill_(skips > 0, 0)
            with self.flat.sparing_frozen():
                arrays = [v.numpy() if v.is_cpu else v for v in vectors]
                self.optimizer.step(update, *arrays, skips=0.0 if skips is None else skips)
        elif self.optimizer:
            self.optimizer.step(self.flat.split(gradient), update)
        else:
            self._adam(gradient, update, skips)
        self.module.constrain()
        if share := update.ewma_share:
            weights, proximal = map(self.flat.vector, ("weights", "proximal"))
            proximal.lerp_(weights, share if skips is None else share * (1 - skips))
        return norm

    def vectors(self) -> dict[str, np.ndarray]:
        return {name: self.flat.stored(name) for name in self.flat.vectors}

    def load_vectors(self, vectors: dict[str, np.ndarray]) -> None:
        for name, vector in vectors.items():
            self.flat.load(name, vector)

    def tensors(self) -> dict[str, np.ndarray]:
        own = self._edits.tensors()
        floats = {name: t for name, t in own.items() if t.dtype == torch.float32}
        arrays = dict(zip(floats, download(list(floats.values())), strict=True))
        return {
            name: arrays[name] if name in arrays else t.cpu().numpy() for name, t in own.items()
        }

    def largest_weight(self) -> float:
        return float(torch.linalg.vector_norm(self.flat.vectors["weights"], math.inf))

    def load_tensors(self, tensors: dict[str, np.ndarray]) -> None:
        self.module.load_state_dict({name: torch.tensor(a) for name, a in tensors.items()})

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self._bf16 else nullcontext()

    @contextmanager
    def drawing(self, key: int) -> Iterator[None]:
        """Seeds all generators that the run's code may draw from."""
        seed, generators = seed_of(key), self.generators
        # `generators` leave out a GPU's.
        seeds_torch = self.device.type != "cpu" if generators else self._draws
        of_torch = seeded(seed, self.device) if seeds_torch else nullcontext()
        with generators or nullcontext(), of_torch:
            if generators:
                generators.reseed(seed)
            yield

    def _to_overwrite(self, total: Tensor) -> Tensor:
        """A copy in torch's own memory, on the device."""
        if self._gradient is None:
            self._gradient = torch.empty_like(self.flat.vectors["weights"])
        return self._gradient.copy_(total)

    def _refit(self, places: Places | None) -> None:
        if places is not None:
            self.size, self._gradient = len(self.flat.vectors["weights"]), None
            if isinstance(self.optimizer, Soap):
                self.optimizer.refit(self.flat.layout, list(places.values()))
            elif self.optimizer:
                self.optimizer.refit(self.trained, list(places.values()))

    def _adam(self, gradient: Tensor, update: Update, skips: Tensor | None) -> None:
        names = "weights", f"{update.phase}_mean", f"{update.phase}_square"
        weights, mean, square = map(self.flat.vector, names)
        step = self._adam_step if skips is None else partial(self._adam_step, skips=skips)
        with self.flat.sparing_frozen():
            if decay := update.lr * update.weight_decay:
                weights.mul_(1 - decay if skips is None else 1 - decay * (1 - skips))
            step([weights, gradient, mean, square], *update.bias_corrected())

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
            self.flat.view("proximal")
            try:
                with torch.no_grad(), self.drawing(key), self.autocast():
                    batch = batch | {"logp_proximal": self.module.assess(batch)["logp"]}
            finally:
                self.flat.view("weights")
        with torch.enable_grad(), self.drawing(key):
            with self.autocast():
                outputs = self.module.assess(batch)
            loss, figures = self.loss(batch, outputs, plan)
            loss = loss * batch["importance"] if "importance" in batch else loss
            if "valid" in batch:  # selecting rows instead would wait for a GPU
                loss = loss.where(batch["valid"], 0)
                figures.setdefault(_WEIGHT, batch["valid"])
            free = {name: p for name, p in self.trained.items() if p.requires_grad}
            found = {}
            if free and loss.requires_grad:
                each = torch.autograd.grad(loss.sum(), list(free.values()), allow_unused=True)
                found = {name: g for name, g in zip(free, each, strict=True) if g is not None}
        with torch.no_grad():
            logged = torch.stack(list(figures.values()))
            logged = logged.where(batch["valid"], 0) if "valid" in batch else logged
        gradients = [
            found[name].to_dense() if name in found else torch.zeros_like(parameter)
            for name, parameter in self.trained.items()
        ]
        return gradients, list(figures), logged.flatten(1).sum(1)

    def _seeded(self, key: int) -> AbstractContextManager[None]:
        return seeded(key, self.device) if self._draws else nullcontext()

    def _copy(self, array: np.ndarray | Tensor) -> Tensor:
        if torch.is_tensor(array):  # a simulator's, which is on the device
            return array
        # Always into torch's own memory: its results change with the alignment of their inputs.
        return torch.from_numpy(array).to(self.device, non_blocking=True, copy=True)


class TorchBackend(Autograd[ActorCritic]):
    is_compiled = False

    def __init__(self, spec: ModelSpec, host_rank: int = 0, shards: range | None = None) -> None:
        """`shards` are those whose environments come to `act_into` together, if they do."""
        config, has_images = spec.config, spec.codecs.observation.images
        device = pick_device(config.device, host_rank)
        with borrowed_global_generators(derived_seed(config.seed, "weights")):
            super().__init__(ActorCritic(spec), config, device, steps_at_once(spec))
        if not (spec.has_user_code or has_images):
            self.load_tensors(self.tensors() | initial_tensors(spec))
        # Seeding the other generators too would slow every model's acting.
        self._draws_beyond_torch = bool(config.model) and draws_beyond_torch(self.module)
        self._edits.note_settings()
        if device.type != "cpu" and not has_images:
            self._rows_at_once = _ROWS_ON_A_GPU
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
        if self._layout and self._draws:  # shards that act together have one key, of any of them
            key = zlib.crc32((next(iter(obs.values())) if noise is None else noise).tobytes())
        inputs, draws, before = tree_map(self._copy, (obs, noise, memory))
        action, logp, value, state = self.act_on_device(inputs, draws, before, key)
        arrays = download([action, logp, value] + ([] if state is None else [state]))
        return Acted(arrays[0], arrays[1], arrays[2], None if state is None else arrays[3])

    def act_on_device(
        self, obs: Tree, noise: Tensor | None, memory: Tensor | None, key: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """`act`, with no wait."""
        module, distribution = self.module, self.module.distribution
        # Inference mode is quicker, but what a user's model caches under it cannot be trained on.
        seeding = self.drawing(key) if self._draws_beyond_torch else self._seeded(key)
        with torch.no_grad() if self._draws else torch.inference_mode(), seeding:
            with self.autocast():
                params, value, _, _, state, _ = module(obs, memory)
            action = distribution.sample(params, noise)
            return action, distribution.log_prob(params, action), value, state

    def act_into(
        self, obs: Observations, noise: np.ndarray, memory: np.ndarray | None, key: int, out: Slots
    ) -> np.ndarray | None:
        if not self._layout:
            out[0][:], out[1][:], out[2][:], memory = self.act(obs, noise, memory, key)
            return memory
        following = None if memory is None else np.empty_like(memory)
        shards, all_shards, most_rows = self._layout
        most_rows = 0 if self._draws else most_rows
        for fill, rows, places in passes(len(noise), shards, all_shards, most_rows):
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
