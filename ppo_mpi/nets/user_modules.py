"""What a user brings in torch: a model, hooks or an optimiser, and their state beside the weights.

Every run imports this, so torch loads on use.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from ppo_mpi.base.encoding import Unstorable, encode, storable_copy
from ppo_mpi.base.objects import packed, saves_itself, unpacked
from ppo_mpi.base.streams import borrowed_global_generators, derived_seed
from ppo_mpi.base.trees import tree_map
from ppo_mpi.config.arguments import stored_name
from ppo_mpi.config.binding import load_bound
from ppo_mpi.config.options import HOOKS, Config
from ppo_mpi.errors import UsageError

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from ppo_mpi.nets.backend import Update

# Hooks' modules that came on the CPU, and were moved to a GPU to train there.
_MOVED: "WeakKeyDictionary[nn.Module, torch.device]" = WeakKeyDictionary()


def load_hook(config: Config, option: str) -> Callable[..., Any] | None:
    """A run's config comes from `with_hooks_built`, so a class's object is the same each time."""
    named = getattr(config, option)
    return None if named is None else load_bound(named, option, config.seed)


def hook_modules(config: Config) -> dict[str, "nn.Module"]:
    """In evaluation mode, like the network."""
    return {name: module.eval() for name, module in _behind_hooks(config, _is_module).items()}


def hooks_for(config: Config, device: "torch.device") -> dict[str, "nn.Module"]:
    """Those modules that train with the network, on its device."""
    modules = hook_modules(config) if config.has_loss_hook else {}
    for module in modules.values() if device.type != "cpu" else ():
        if all(tensor.is_cpu for tensor in module.parameters()):
            _MOVED[module] = device
    return {name: module.to(device) for name, module in modules.items()}


@contextmanager
def beside_its_inputs(hook: Any) -> Iterator[None]:
    """A rollout is arrays on the host, so a hook's modules return there while it reads one."""
    moved = [module for module in _objects_behind(hook) if _is_module(module) and module in _MOVED]
    views = [(parameter, parameter.data) for module in moved for parameter in module.parameters()]
    for module in moved:
        module.cpu()
    try:
        yield
    finally:
        for parameter, view in views:
            parameter.data = view.copy_(parameter.data)
        for module in moved:
            module.to(_MOVED[module])


def _objects_behind(hook: Any) -> Iterator[Any]:
    """A hook may be an object, a method of one, or a partial that is given one."""
    if isinstance(hook, partial):
        for part in hook.func, *hook.args, *hook.keywords.values():
            yield from _objects_behind(part)
    else:
        yield getattr(hook, "__self__", hook)


def _is_module(thing: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.nn.Module)


def _is_other_with_state(thing: Any) -> bool:
    return saves_itself(thing) and not _is_module(thing)


def _behind_hooks(config: Config, is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """Each object once, by the name under which it is stored."""
    found: dict[int, tuple[str, Any]] = {}
    for option in HOOKS:
        for place, thing in enumerate(
            filter(is_wanted, _objects_behind(load_hook(config, option)))
        ):
            found.setdefault(id(thing), (f"{option}{place or ''}", thing))
    return dict(found.values())


class HookObjects:
    """The hooks' objects that are no modules, but have `state_dict` and `load_state_dict`."""

    def __init__(self, config: Config) -> None:
        self._objects = _behind_hooks(config, _is_other_with_state)

    def state_dict(self) -> dict[str, Any]:
        try:
            return {name: packed(thing.state_dict()) for name, thing in self._objects.items()}
        except Unstorable as error:
            raise UsageError(f"A hook's state_dict holds {error}. Leave that out.") from None

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, state in saved.items():
            if name not in self._objects:
                raise UsageError(f"This run's {name} had a state_dict. Pass that object again.")
            self._objects[name].load_state_dict(unpacked(state))


@dataclass(frozen=True)
class UserModules:
    """What their state_dicts hold beyond the flat vector: buffers and frozen layers."""

    modules: Mapping[str, "nn.Module"] = field(default_factory=dict)
    # Hooks' parameters are in the flat vector only where a loss hook can train them.
    hooks_train: bool = False

    @classmethod
    def of(cls, config: Config, network: "nn.Module | None" = None) -> "UserModules":
        own = {} if network is None else {"model": network}
        return cls(hook_modules(config) | own, config.has_loss_hook)

    def state_dict(self) -> dict[str, dict[str, Any]]:
        return {name: self._untrained(name) for name in self.modules}

    def load_state_dict(self, saved: dict[str, dict[str, Any]]) -> None:
        for name in saved.keys() - self.modules.keys():
            raise UsageError(f"This run's {name} was a torch module. Pass that module again.")
        for name, state in saved.items():
            try:
                if unfit := sorted(state.keys() ^ self._untrained(name).keys()):
                    raise RuntimeError(f"only one of the two has {unfit[0]}")
                self.modules[name].load_state_dict(storable_copy(state), strict=False)
            except RuntimeError as error:
                cause = " ".join(str(error).split())
                raise UsageError(
                    f"The saved state of {name} does not fit the one given: {cause}. "
                    "Pass the run's own, built alike on every rank."
                ) from None

    def _untrained(self, name: str) -> dict[str, Any]:
        torch, trains = sys.modules["torch"], name == "model" or self.hooks_train
        state = {}
        for key, item in self.modules[name].state_dict(keep_vars=True).items():
            if not torch.is_tensor(item):
                state[key] = item
            elif not (trains and isinstance(item, torch.nn.Parameter) and item.requires_grad):
                # NumPy, through which they are stored, has no bfloat16.
                dtype = torch.float32 if item.dtype == torch.bfloat16 else item.dtype
                state[key] = item.detach().cpu().to(dtype)
        return state


class UserOptimizer:
    """The run's `lr` is the first group's step size. Other groups keep their ratio to that one."""

    def __init__(self, config: Config, named: dict[str, "Tensor"]) -> None:
        self._config, self._named = config, dict(named)
        self._name = f"optimizer={stored_name(config.optimizer)}"
        self._factory = load_bound(config.optimizer, "optimizer")
        phases = ["policy", "auxiliary"] if config.has_auxiliary_phase else ["policy"]
        self._optimizers = {phase: self._made() for phase in phases}
        self.notices = self._doubts(self._groups("policy"), self._note_rates())

    def refit(self, named: dict[str, "Tensor"], places: Sequence[int | None]) -> None:
        """Make the optimisers anew for other parameters. Each keeps the state of its old place."""
        before, self._named = list(self._named.values()), dict(named)
        elders = {
            p: before[at] for p, at in zip(named.values(), places, strict=True) if at is not None
        }
        for phase, old in self._optimizers.items():
            state = {p: own for optimizer in old for p, own in optimizer.state.items()}
            self._optimizers[phase] = self._made()
            for optimizer in self._optimizers[phase]:
                own = [p for group in optimizer.param_groups for p in group["params"]]
                optimizer.state.update({p: state[elders[p]] for p in own if elders.get(p) in state})
        self._note_rates()

    def step(self, gradients: Sequence["Tensor"], update: "Update") -> None:
        """`gradients` are in the order of the parameters."""
        parameters = self._named.values()
        views = [parameter.data for parameter in parameters]
        for group, ratio in zip(self._groups(update.phase), self._ratios, strict=True):
            group["lr"] = update.lr * ratio
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient if parameter.requires_grad else None
        with borrowed_global_generators(derived_seed(self._config.seed, update.phase, update.step)):
            for optimizer in self._optimizers[update.phase]:
                optimizer.step()
        for (name, parameter), view in zip(self._named.items(), views, strict=True):
            parameter.grad = None
            if parameter.data_ptr() != view.data_ptr():  # it assigned to `.data`
                parameter.data = view.copy_(parameter.data)
            if not view.isfinite().all():
                raise UsageError(
                    f"{self._name} left {name}, {list(view.shape)}, not finite, though its "
                    "gradient was. Lower --lr, or mend the optimiser."
                )
        if update.step == 1:
            self._check_storable()

    def state_dict(self) -> dict[str, Any]:
        return {phase: [o.state_dict() for o in own] for phase, own in self._optimizers.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        import torch

        # Into torch's own memory: its results change with the alignment of their inputs.
        state = tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, state)
        try:
            for phase, saved in state.items():
                for optimizer, own in zip(self._optimizers[phase], saved, strict=True):
                    optimizer.load_state_dict(own)
        except ValueError as error:
            raise UsageError(
                f"{self._name} does not fit the saved state: {error}. Pass the run's own."
            ) from None

    def _made(self) -> list["Optimizer"]:
        import torch

        named = [item for item in self._named.items() if item[1].numel()]
        try:
            made = self._factory(named)
        except (TypeError, ValueError) as error:
            if not isinstance(self._factory, partial):
                raise
            raise UsageError(
                f"{self._name} cannot be made: {error}. Check its arguments."
            ) from None
        optimizers = list(made) if isinstance(made, (list, tuple)) and made else [made]
        for optimizer in optimizers:
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise UsageError(
                    f"{self._name} returned a {type(optimizer).__name__}. "
                    "It must return a torch.optim.Optimizer, or a list of them."
                )
            closure = inspect.signature(optimizer.step).parameters.get("closure")
            if closure and closure.default is closure.empty:
                raise UsageError(
                    f"{self._name} needs a closure that computes the loss again, and a step here "
                    "has one gradient, summed over all shards. Choose another optimiser."
                )
        return optimizers

    def _note_rates(self) -> float:
        """Returns the first group's."""
        rates = [float(group.get("lr") or 0) for group in self._groups("policy")]
        self._ratios = [rate / rates[0] if rates[0] else 1.0 for rate in rates]
        return rates[0]

    def _groups(self, phase: str) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers[phase] for group in optimizer.param_groups]

    def _doubts(self, groups: list[dict[str, Any]], first_rate: float) -> list[str]:
        held = {id(parameter) for group in groups for parameter in group["params"]}
        if held - set(map(id, self._named.values())):
            raise UsageError(
                f"{self._name} holds parameters that it was not given, which would get no "
                "gradient. Build it from its argument alone."
            )
        doubts = []
        if left := [name for name, p in self._named.items() if id(p) not in held and p.numel()]:
            doubts.append(f"{self._name} leaves out {', '.join(left)}, so those do not train.")
        default = inspect.signature(type(self._optimizers["policy"][0])).parameters.get("lr")
        if first_rate not in (self._config.lr, default and default.default):
            doubts.append(
                f"{self._name} was made with lr={first_rate:g}, but the run's "
                f"lr={self._config.lr:g} sets its step size. To keep yours, pass "
                f"--lr {first_rate:g}."
            )
        return doubts

    def _check_storable(self) -> None:
        """Now, and not at a checkpoint that comes after hours."""
        try:
            encode(self.state_dict(), {})
        except TypeError as error:
            raise UsageError(
                f"The state of {self._name} cannot be checkpointed: {error}. "
                "Keep it in float32 tensors and plain values."
            ) from None
