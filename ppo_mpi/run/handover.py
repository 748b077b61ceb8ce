"""Carry into a run what the user did to its model before `fit`.

A rank that has looked at the model trains those very layers. Rank 0's edits go to all as data.
"""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.state import PolicyState
from ppo_mpi.nets.backend import Trainable
from ppo_mpi.nets.user_modules import UserOptimizer
from ppo_mpi.parallel.world import AgreedUsageError, World
from ppo_mpi.tasks.warm_start import fixed_normalizer

# By the name of each tensor, layer and setting: a value that changes when that does.
Marks = dict[str, Any]
_NORMALIZER = {"obs_mean", "obs_scale"}
# These mean the same under any normaliser.
_BLIND = ("distribution.", "policy_head.bias", "value_head.bias")


def marks_of(backend: Trainable) -> Marks:
    import torch

    marks: Marks = {}
    for name, layer in backend.module.named_modules():
        hooks = len(layer._forward_hooks), len(layer._forward_pre_hooks), len(layer._backward_hooks)
        marks[name or "the model"] = type(layer).__name__, hooks, "forward" in vars(layer)
    for name, tensor in backend.module.state_dict(keep_vars=True).items():
        if torch.is_tensor(tensor):
            content = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            marks[name] = tuple(tensor.shape), zlib.crc32(content.data)
            marks[f"{name}.requires_grad"] = tensor.requires_grad
    return marks | {k: repr(v) for k, v in backend.state_dict().get("settings", {}).items()}


class Edits(NamedTuple):
    """Of one policy, as they travel to a process that has not seen the model."""

    # Those that were written.
    tensors: dict[str, Any]
    # The backend's `state_dict`.
    network: dict[str, Any]
    outcome: Marks

    @classmethod
    def since(cls, first: Marks, backend: Trainable) -> "Edits | None":
        if (now := marks_of(backend)) == first:
            return None
        backend.follow()
        state = backend.module.state_dict()
        written = {k: t.cpu().clone() for k, t in state.items() if now.get(k) != first.get(k)}
        return cls(written, backend.state_dict(), now)

    def make(self, backend: Trainable) -> None:
        """As far as the model allows. Its marks tell whether that was all."""
        with suppress(UsageError, KeyError, RuntimeError):
            backend.load_state_dict(self.network)
            backend.module.load_state_dict(self.tensors, strict=False)


@dataclass
class Handover:
    """Both are by policy, and empty for a process that has not looked."""

    modules: Mapping[str, Any] = field(default_factory=dict)
    edits: Mapping[str, Edits] = field(default_factory=dict)

    def give_to(self, policies: Mapping[str, PolicyState], world: World) -> bool:
        """Collective. Returns whether the user has changed anything."""
        for name, module in self.modules.items():
            world.pulse.beats += 1
            _adopt(policies[name].backend, module)
        self.modules = {}
        if not world.reduce(bool(self.edits), any):
            return False
        edits, self.edits = world.broadcast(self.edits), {}
        for name, policy in policies.items():
            if own := edits.get(name):
                own.make(policy.backend)
            marks = marks_of(policy.backend)
            _check_alike(marks, own.outcome if own else world.broadcast(marks), world)
            if own and _needs_fixed_normalizer(policy, own):
                log.info("trainer.model was changed under its normaliser, so that now stays fixed.")
                tensors = policy.backend.tensors()
                policy.set_observations(fixed_normalizer(tensors, policy.unit_free))
        return True


def _adopt(backend: Trainable, shown: Any) -> None:
    """Each layer and its twin share their attributes from now on, so either name reaches it."""
    module, size = backend.module, backend.size
    # A user's optimiser is made anew for other parameters, and would lose what its groups hold.
    optimizer = backend.optimizer if isinstance(backend.optimizer, UserOptimizer) else None
    kept = optimizer.state_dict() if optimizer else {}
    twins = dict(shown.to(next(module.parameters()).device).named_modules())
    shown.zero_grad()
    for name, layer in list(module.named_modules()):
        if (twin := twins.get(name)) is not layer and type(twin) is type(layer):
            attributes = vars(twin) | {k: v for k, v in vars(layer).items() if k == "spec"}
            vars(layer).clear()
            vars(layer).update(attributes)
            twin.__dict__ = vars(layer)
    backend.follow()
    if optimizer and backend.size == size:
        optimizer.load_state_dict(kept)


def _check_alike(marks: Marks, wanted: Marks, world: World) -> None:
    names = (name for name in wanted | marks if marks.get(name) != wanted.get(name))
    found = world.reduce(next(names, None), lambda each: next(filter(None, each), None))
    if found:
        raise AgreedUsageError(
            f"The ranks' models differ in {found}, after what was done to trainer.model before "
            "fit. Rank 0's weights, freezing, pruning and settings reach all ranks, but no code "
            "and no new layer. Make such a change alike on every rank, or build it with --model."
        )


def _needs_fixed_normalizer(policy: PolicyState, edits: Edits) -> bool:
    """If the user has set it, or has fitted weights to one that the first rollout would fill."""
    is_fitted = not all(name.startswith(_BLIND) for name in edits.tensors)
    is_set = bool(_NORMALIZER & edits.tensors.keys())
    return bool(policy.normalized) and (is_set or (is_fitted and not policy.observations.weight))
