"""The plain torch code beside the kernels, on the same memory: the audit, and users' losses."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.kernels.losses import OUTPUTS
from ppo_mpi.kernels.tracing import check_no_hooks, structure, trace
from ppo_mpi.kernels.watch import IMPLIED, Watch
from ppo_mpi.nets.backend import Obstacle, Sums, lacks_proximal
from ppo_mpi.nets.network import Encoded, ModelSpec, graph_of, observations
from ppo_mpi.nets.torch_backend import TorchBackend, seed_of

# The kernels' own `gradients`.
Gradients = Callable[[Sequence[Tree], Config, Sequence[Any], Sequence[int]], list[Sums]]
_STEPS_COMPARED = 32
_PARTS = "_modules", "_parameters"


class UserCode:
    """Each check raises an Obstacle where the kernels would not give the plain code's result."""

    def __init__(self, spec: ModelSpec, shards: range | None) -> None:
        self.plain, self._spec = TorchBackend(spec, shards=shards), spec
        self._module, self._trained = self.plain.module, self.plain.trained
        self._obs, self._outline = observations(spec), _outline(self._module)
        self._encoded = self._traced()
        shapes = {name: tuple(tensor.shape) for name, tensor in self._trained.items()}
        self.graph = replace(graph_of(spec, self._encoded, self._obs), shapes=shapes)
        self._outputs = [name for name in OUTPUTS if getattr(self.graph, name, True)]
        if spec.config.value_outputs == 1:
            self._outputs.remove("values")

    def share(self, vectors: dict[str, np.ndarray], normalizer: np.ndarray) -> None:
        """Work on the kernels' memory."""
        self.plain.flat.adopt(vectors)
        rows = zip(("obs_mean", "obs_scale"), torch.from_numpy(normalizer), strict=True)
        self._normalizer = dict(rows) if self._spec.config.normalize_obs else {}
        self._weights = vectors["weights"]
        for name, row in self._normalizer.items():
            getattr(self._module, name).data = row
        self._watch = self._new_watch()

    def has_changed(self) -> bool:
        """Beyond the values of its tensors, however those were written."""
        self.plain.loss.look_again()
        if not self._watch.has_changed():
            return False
        self.plain.follow()
        for name, row in self._normalizer.items():
            getattr(self._module, name).data = row.copy_(getattr(self._module, name))
        if not self._watch.has_changed():
            return False
        self._watch = self._new_watch()
        return True

    def check_structure(self) -> None:
        """It needs no data, and sees what no numbers would: a hook, or a rare branch."""
        is_moved = self.plain.flat.vectors["weights"].data_ptr() != self._weights.ctypes.data
        if is_moved or list(self._trained) != list(self.graph.shapes):
            raise Obstacle("the model has other parameters than it had")
        for name in (name for name, p in self._trained.items() if not p.requires_grad):
            raise Obstacle(f"{name} is frozen")
        check_no_hooks(self._module)
        before, now = self._outline, _outline(self._module)
        for key, value in (before | now).items():
            if before.get(key) != now.get(key) and (key in before or callable(value)):
                raise Obstacle(f"{key[0] or 'the model'} was changed")
        for name, encoded in self._traced().items():
            if structure(encoded) != structure(self._encoded[name]):
                raise Obstacle("forward calls other functions than it did")

    def check_gradient(self, kernels: Gradients, share: Tree, plan: Config) -> None:
        """Rounding can put one sample on the other side of a kink, so a second set must agree."""
        count, name = max(1, _STEPS_COMPARED // max(1, share["target"][:1].size)), None
        for start in range(0, len(share["target"]), count)[:2]:
            rows = tree_map(itemgetter(slice(start, start + count)), share)
            if not (name := self._first_to_differ(kernels, rows, plan)):
                break
        if name:
            raise Obstacle(f"the gradient of {name} differs from autograd's")

    def check_on_random_rows(self, kernels: Gradients) -> None:
        """The weights are moved meanwhile, since a zero would hide a fault."""
        rng, count = np.random.default_rng(0), 2 * _STEPS_COMPARED
        obs = {"vector": rng.standard_normal((count, self._obs.width), np.float32)}
        noise = self._spec.codecs.action.noise(rng, 1, count)[0]
        action, logp, value, _ = self.plain.act(obs, noise, self.plain.initial_memory(count), 0)
        rows: Tree = {"obs": obs, "action": action, "logp": logp, "value": value.copy()}
        rows |= {"advantage": np.ones_like(value), "target": value + 1}
        if self.graph.memory_size:
            rows = tree_map(lambda array: array.reshape(-1, 4, *array.shape[1:]), rows)
            rows["first"] = np.zeros(rows["target"].shape, bool)
            rows["memory"] = self.plain.initial_memory(len(rows["first"]))
        start = self._weights.copy()
        try:
            self._weights += 0.02 * rng.standard_normal(start.size, np.float32)
            self.check_gradient(kernels, rows, Config())
        finally:
            self._weights[:] = start

    def with_hooks(
        self,
        infer: Callable[..., dict[str, np.ndarray]],
        kernels: Gradients,
        shares: Sequence[Tree],
        plan: Config,
        outs: Sequence[Any],
        keys: Sequence[int],
    ) -> list[Sums]:
        """Torch differentiates the user's terms by the outputs, and the kernels go on."""
        seeded, rest, generators = [], [], self.plain.generators
        assert generators
        with torch.enable_grad(), generators:
            for share, key in zip(shares, keys, strict=True):
                if lacks_proximal(share, plan):
                    share = share | {
                        "logp_proximal": infer(share, "logp", vector="proximal")["logp"]
                    }
                batch = tree_map(torch.from_numpy, share)
                outputs = tree_map(torch.from_numpy, infer(share, *self._outputs))
                inputs = {f"d_{name}": output.requires_grad_() for name, output in outputs.items()}
                generators.reseed(seed_of(key))
                terms = self.plain.loss.user_terms(batch, outputs, plan, has_graph=False)
                found = _gradients(terms, batch, inputs | self._trained, plan.vf_coef)
                seeds = {n: found.pop(n).contiguous().numpy() for n in inputs if n in found}
                seeded.append(share | seeds)
                rest.append((batch.get("valid"), terms, found))
        results = kernels(seeded, plan, outs, keys)
        for (_, sums), out, (valid, terms, found) in zip(results, outs, rest, strict=True):
            for name, gradient in found.items():  # of a hook's parameters, or of any that it reads
                out[self.graph.starts[name] :][: gradient.numel()] += gradient.numpy().ravel()
            for name, term in terms.items():
                real = term.detach() if valid is None else term.detach()[valid]
                sums[name] = sums.get(name, 0.0) + real.sum().item()
        return results

    def _first_to_differ(self, kernels: Gradients, rows: Tree, plan: Config) -> str | None:
        """Random terms stand in for the user's, which torch computes on either path.

        They also keep the gradient well above its rounding when the real one has all but vanished.
        """
        rng, shape = np.random.default_rng(0), rows["target"].shape
        rows = {name: field for name, field in rows.items() if name != "importance"}
        for name in "d_logp", "d_value":
            rows[name] = rng.standard_normal(shape, np.float32) * rows.get("valid", True)
        if "values" in self._outputs:
            each = rng.standard_normal(self.graph.values.width, np.float32)
            rows["d_values"] = rows["d_value"][..., None] * each
        kernels([rows], plan, [found := np.empty(self.graph.size, np.float32)], [0])
        true = self._plain_gradient(rows, plan)
        if not self._first_beyond(found - true, true, 0 * true):
            return None
        # Rounding weighs more where the policy is sharp. A nudge to the inputs tells how much.
        obs = rows["obs"] | {"vector": rows["obs"]["vector"] * np.float32(1 + 1e-5)}
        nudged = self._plain_gradient(rows | {"obs": obs}, plan)
        return self._first_beyond(found - true, true, nudged - true)

    def _first_beyond(self, error: np.ndarray, true: np.ndarray, slack: np.ndarray) -> str | None:
        if not np.isfinite(floor := 1e-4 * np.abs(true).max()):  # such a step is skipped
            return None
        errors, sizes, slacks = (
            {name: np.abs(part).max(initial=0) for name, part in self.graph.views(flat).items()}
            for flat in (error, true, slack)
        )
        return next(
            (n for n in errors if not errors[n] <= 3e-3 * sizes[n] + slacks[n] + floor), None
        )

    def _plain_gradient(self, rows: Tree, plan: Config) -> np.ndarray:
        out, loss = np.empty(self.graph.size, np.float32), self.plain.loss
        self.plain.loss = cast(Any, partial(_with_stand_ins, loss.without_hooks))
        try:
            self.plain.gradient(self.plain.copied(rows), plan, out, 0)
        finally:
            self.plain.loss = loss
        return out

    def _traced(self) -> dict[str, Encoded]:
        names = {id(tensor): name for name, tensor in self._trained.items()}
        trunks = self._spec.torsos if self._spec.config.model else ()
        return {n: trace(getattr(self._module, n).encoder, self._obs, names) for n in trunks}

    def _new_watch(self) -> Watch:
        watch = Watch()
        names = *IMPLIED, *_PARTS, "forward", "assess", "constrain"
        watch.add_reach(self._module.modules(), names)
        for hook in self.plain.hooks.values():  # their code runs anyway
            watch.add_reach(hook.modules(), _PARTS)
        return watch


def _with_stand_ins(built_in: Callable[..., Any], batch: Tree, outputs: Tree, plan: Config) -> Any:
    loss, figures = built_in(batch, outputs, plan)
    for name in (name for name in OUTPUTS if f"d_{name}" in batch):
        loss = loss + (batch[f"d_{name}"] * outputs[name]).reshape(*loss.shape, -1).sum(-1)
    return loss, figures


def _outline(network: nn.Module) -> dict[tuple[str, str], Any]:
    """The classes and settings of the built-in layers, which are restated and not traced."""
    return {
        (name, key): value
        for name, layer in network.named_modules()
        if ".encoder.network" not in name
        for key, value in (vars(layer) | {"training": None, "class": type(layer)}).items()
        if callable(value) or isinstance(value, (int, float, str))
    }


def _gradients(
    terms: dict[str, Tensor], batch: Tree, inputs: dict[str, Tensor], vf_coef: float
) -> dict[str, Tensor]:
    """Of the terms' weighted sum, by those of the inputs that it depends on."""
    if not (trained := {name: term for name, term in terms.items() if term.requires_grad}):
        return {}
    weights = batch["importance"] if "importance" in batch else torch.ones_like(batch["target"])
    weights = weights * batch["valid"] if "valid" in batch else weights
    each = [vf_coef * weights if name == "loss_value" else weights for name in trained]
    found = torch.autograd.grad([*trained.values()], [*inputs.values()], each, allow_unused=True)
    return {name: g.to_dense() for name, g in zip(inputs, found, strict=True) if g is not None}
