"""The torch backend's optimisers: Adam on the flat vector, or a user's own on views of it."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppo_mpi.base.encoding import encode
from ppo_mpi.base.streams import borrowed_global_generators, derived_seed
from ppo_mpi.base.trees import tree_map
from ppo_mpi.config.naming import check_signature, load_named, name_of
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.backend import ADAM_BETAS, Update

Step = Callable[[Tensor, Tensor, Tensor, Tensor, float, float], None]


def adam_for(device: torch.device) -> Step:
    """The one-pass kernel is private to torch, so it must first pass a trial step."""
    # At this step the kernel's own bias corrections are 1.
    fused: Callable[..., None] = partial(_fused_step, torch.tensor(1e9, device=device))
    start = torch.linspace(0.1, 2, 4 * 19, device=device).view(4, 19)
    expected, found = start.clone(), start.clone()
    plain_step(*expected, 0.5, 0.1)  # type: ignore[call-arg]
    try:
        fused(*found, 0.5, 0.1)
    except (AttributeError, TypeError, RuntimeError):
        return plain_step
    return fused if torch.allclose(found, expected, rtol=1e-4, atol=1e-6) else plain_step


def plain_step(
    weights: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, size: float, epsilon: float
) -> None:
    mean.lerp_(gradient, 1 - ADAM_BETAS[0])
    square.lerp_(gradient.square(), 1 - ADAM_BETAS[1])
    weights.addcdiv_(mean, square.sqrt().add_(epsilon), value=-size)


def _fused_step(
    late: Tensor,
    weights: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    size: float,
    epsilon: float,
) -> None:
    # What torch.optim.Adam(fused=True) calls. Constructing that takes seconds.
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


class UserOptimizer:
    """The run's `lr` is the first group's step size. Other groups keep their ratio to that one."""

    def __init__(self, config: Config, named: dict[str, Tensor]) -> None:
        self._config, self._named = config, named
        self._name = f"optimizer={name_of(config.optimizer)}"
        self._factory = load_named(config.optimizer, "optimizer")
        check_signature(self._factory, "optimizer", "named_parameters")
        phases = ["policy", "auxiliary"] if config.has_auxiliary_phase else ["policy"]
        self._optimizers = {phase: self._made() for phase in phases}
        groups = self._groups("policy")
        rates = [float(group.get("lr") or 0) for group in groups]
        self._ratios = [rate / rates[0] if rates[0] else 1.0 for rate in rates]
        self.notices = self._doubts(groups, rates[0])

    def step(self, gradients: Sequence[Tensor], update: Update) -> None:
        """`gradients` are in the order of the parameters."""
        parameters = self._named.values()
        views = [parameter.data for parameter in parameters]
        for group, ratio in zip(self._groups(update.phase), self._ratios, strict=True):
            group["lr"] = update.lr * ratio
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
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

    def _made(self) -> list[torch.optim.Optimizer]:
        made = self._factory([item for item in self._named.items() if item[1].numel()])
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
