"""Torch modules that a user brings, as a model or as hooks, and their state beside the weights."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from ppo_mpi.base.encoding import storable_copy
from ppo_mpi.config.naming import check_signature, load_named
from ppo_mpi.config.options import HOOKS, Config
from ppo_mpi.errors import UsageError

if TYPE_CHECKING:
    from torch import nn


def load_hook(config: Config, option: str) -> Callable[..., Any] | None:
    if (named := getattr(config, option)) is None:
        return None
    hook = load_named(named, option)
    if isinstance(hook, type):
        raise UsageError(f"{option} is the class {hook.__name__}. Pass an instance of it.")
    check_signature(hook, option, *(["batch", "outputs"] if "loss" in option else ["rollout"]))
    return hook


def hook_modules(config: Config) -> dict[str, "nn.Module"]:
    """The modules behind the hooks, each once, in evaluation mode like the network."""
    found: dict[int, tuple[str, nn.Module]] = {}
    for option in HOOKS:
        for place, module in enumerate(_modules_behind(load_hook(config, option))):
            found.setdefault(id(module), (f"{option}{place or ''}", module.eval()))
    return dict(found.values())


def _modules_behind(hook: Any) -> Iterator["nn.Module"]:
    """A hook may be a module, a method of one, or a partial that is given one."""
    owner, torch = getattr(hook, "__self__", hook), sys.modules.get("torch")
    if torch and isinstance(owner, torch.nn.Module):
        yield owner
    elif isinstance(hook, partial):
        for part in hook.func, *hook.args, *hook.keywords.values():
            yield from _modules_behind(part)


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
                state[key] = (
                    item.detach()
                    .cpu()
                    .to(torch.float32 if item.dtype == torch.bfloat16 else item.dtype)
                )
        return state
