"""The loss of a minibatch, in torch: its terms, their sum in each phase, and the user's hooks.

The loss reads its options from `plan`, so a new one needs its line in `config/options.py` and its
use here. Any edit to this file sends runs to the torch backend, where it takes effect. To win the
kernels back, restate it in `kernels/losses.py`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ppo_mpi.base.messages import log
from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.config.naming import check_term_names
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.backend import EVERY_TARGET, OWN_FIELDS, Obstacle, is_auxiliary
from ppo_mpi.nets.user_modules import load_hook

MAX_LOG_IMPORTANCE = math.log(100.0)
# Each hook that replaces a term, and the name under which that is logged.
_REPLACING = {"policy_loss": "loss_policy", "value_loss": "loss_value"}

# The per-sample loss, and the per-sample figures that are logged.
Terms = tuple[Tensor, dict[str, Tensor]]


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """−min(r·A, clip(r, 1−ε, 1+ε)·A)."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def decoupled_surrogate(
    logp: Tensor, logp_proximal: Tensor, logp_behaviour: Tensor, advantage: Tensor, clip: float
) -> Tensor:
    """(π_prox/π_behav) times the clipped surrogate of π/π_prox, with π/π_behav capped at 100."""
    behaviour = torch.maximum(logp_behaviour, logp.detach() - MAX_LOG_IMPORTANCE)
    # One exponential of summed logarithms: the two factors alone can overflow.
    log_ratio = logp - logp_proximal
    lowest = math.log(1 - clip) if clip < 1 else -math.inf
    bounded = torch.where(
        advantage >= 0, log_ratio.clamp(max=math.log(1 + clip)), log_ratio.clamp(min=lowest)
    )
    return -advantage * (logp_proximal - behaviour + bounded).exp()


def value_error(value: Tensor, target: Tensor, old_value: Tensor, clip: float | None) -> Tensor:
    """(V − target)². With `clip`, the larger of that and the error of V held near its old value."""
    error = (value - target).square()
    if clip is None:
        return error
    held = old_value + (value - old_value).clamp(-clip, clip)
    return torch.maximum(error, (held - target).square())


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """r − 1 − log r: unbiased, and never negative."""
    return log_ratio.expm1() - log_ratio


def policy_phase_loss(
    batch: Tree,
    outputs: Tree,
    plan: Config,
    policy: Tensor | None = None,
    value: Tensor | None = None,
) -> Terms:
    """loss = policy + vf_coef·value − ent_coef·entropy + kl_coef·½(log ratio)² +
    bound_coef·overshoot.

    The proximal policy is the batch's `logp_proximal`, or else the behaviour policy. `policy` and
    `value` are the results of a user's `policy_loss` and `value_loss`, which replace those terms.
    """
    logp, advantage, clip = outputs["logp"], batch["advantage"], plan.clip
    log_ratio = logp - batch.get("logp_proximal", batch["logp"])
    if policy is None and "logp_proximal" in batch:
        proximal = batch["logp_proximal"]
        policy = decoupled_surrogate(logp, proximal, batch["logp"], advantage, clip)
    elif policy is None:
        policy = clipped_surrogate(log_ratio, advantage, clip)
    if plan.kl_coef:
        policy = policy + 0.5 * plan.kl_coef * log_ratio.square()
    if value is None and EVERY_TARGET in batch:
        each = value_error(outputs["values"], batch[EVERY_TARGET], batch["values"], plan.value_clip)
        value = each.sum(-1)
    elif value is None:
        value = value_error(outputs["value"], batch["target"], batch["value"], plan.value_clip)
    loss = policy + plan.vf_coef * value
    if plan.ent_coef:
        loss = loss - plan.ent_coef * outputs["entropy"]
    if "overshoot" in outputs:  # out there all samples act alike, so nothing else pulls back
        loss = loss + plan.bound_coef * outputs["overshoot"]
    log_ratio = log_ratio.detach()
    return loss, {
        "loss_policy": policy,
        "loss_value": value,
        "entropy": outputs["entropy"],
        "approx_kl": approximate_kl(log_ratio),
        "clip_fraction": (log_ratio.expm1().abs() > clip).float(),
    }


def auxiliary_phase_loss(batch: Tree, outputs: Tree, plan: Config) -> Terms:
    """Teach the policy's features the value, while the clone loss holds the policy still."""
    value = (outputs["value"] - batch["target"]).square()
    auxiliary = (outputs["auxiliary_value"] - batch["target"]).square()
    loss = plan.vf_coef * (value + auxiliary) + plan.clone_coef * outputs["clone_kl"]
    return loss, {
        "loss_value": value,
        "loss_auxiliary": auxiliary,
        "loss_clone": outputs["clone_kl"],
    }


class Loss:
    """The per-sample loss of either phase, with the user's parts in it."""

    def __init__(
        self, config: Config, as_user_sees: Callable[[Tree], Tree], trained: Iterable[Tensor]
    ) -> None:
        # Those that replace a built-in term, by their options.
        hooks = {option: load_hook(config, option) for option in _REPLACING}
        self._replacing = {option: hook for option, hook in hooks.items() if hook is not None}
        self._extra = load_hook(config, "extra_loss")
        self._as_user_sees, self._trained = as_user_sees, trained
        self._leaves: list[Tensor] = []
        self.look_again()

    def look_again(self) -> None:
        """At the next call, look for weights that the hooks read and nobody trains."""
        self._looks = True

    def __call__(self, batch: Tree, outputs: Tree, plan: Config) -> Terms:
        if is_auxiliary(batch):
            return auxiliary_phase_loss(batch, outputs, plan)
        terms = self.user_terms(batch, outputs, plan)
        policy, value = terms.pop("loss_policy", None), terms.pop("loss_value", None)
        loss, figures = policy_phase_loss(batch, outputs, plan, policy, value)
        return sum(terms.values(), loss), figures | terms

    def without_hooks(self, batch: Tree, outputs: Tree, plan: Config) -> Terms:
        """The part of the policy phase's loss that the kernels compute."""
        zeros = torch.zeros_like(batch["target"])
        policy, value = (zeros if option in self._replacing else None for option in _REPLACING)
        return policy_phase_loss(batch, outputs, plan, policy, value)

    def user_terms(
        self, batch: Tree, outputs: Tree, plan: Config, has_graph: bool = True
    ) -> dict[str, Tensor]:
        """Those of `extra_loss` by name, and the others as "loss_policy" and "loss_value".

        The kernels' outputs lack torch's graph of the network.
        """
        if not self._replacing and self._extra is None:
            return {}
        # They get copies, so that a write reaches neither the built-in loss nor a later epoch.
        seen: Tree = self._as_user_sees(tree_map(torch.clone, batch)) | {"clip": plan.clip}
        seen |= seen.pop(OWN_FIELDS, {})
        seen["target"] = seen.pop(EVERY_TARGET, seen["target"])
        given = {name: output.clone() for name, output in outputs.items() if name != "overshoot"}
        originals = {copy: outputs[name] for name, copy in given.items()}
        if "values" not in given:
            given["values"], seen["values"] = given["value"][..., None], seen["value"][..., None]
        try:
            with _Derivatives(originals if has_graph else None):
                replaced = {option: hook(seen, given) for option, hook in self._replacing.items()}
                terms = {} if self._extra is None else self._extra(seen, given)
        except KeyError as error:
            in_batch, in_outputs = (", ".join(sorted(map(str, own))) for own in (seen, given))
            error.add_note(f"A loss hook's batch has {in_batch}; its outputs has {in_outputs}.")
            raise
        found = {_REPLACING[o]: _checked(o, term, batch, outputs) for o, term in replaced.items()}
        if not isinstance(terms, Mapping):
            raise UsageError(
                f"extra_loss returned a {type(terms).__name__}. Return a dict of per-sample terms, "
                f"each {list(batch['target'].shape)}."
            )
        check_term_names("extra_loss", terms)
        for name, term in terms.items():
            found[name] = _checked(f"extra_loss term {name!r}", term, batch, outputs)
        if self._looks:
            _warn_of_constants(replaced, outputs)
            self._refuse_strays(found, list(given.values()))
        return found

    def _refuse_strays(self, terms: dict[str, Tensor], outputs: list[Tensor]) -> None:
        """A tensor that asks for a gradient and lasts from call to call counts as a weight."""
        trained, lasting = set(map(id, self._trained)), set(map(id, self._leaves))
        leaves = [(n, leaf) for n, term in terms.items() for leaf in _leaves_behind(term, outputs)]
        self._looks, self._leaves = False, [leaf for _, leaf in leaves]
        for name, leaf in leaves:
            if id(leaf) not in trained and (isinstance(leaf, nn.Parameter) or id(leaf) in lasting):
                raise UsageError(
                    f"Your loss term {name!r} depends on a weight of shape {list(leaf.shape)} "
                    "that the trainer does not know, and so could neither train nor save. To train "
                    "it, make the hook a torch module that holds it, or a functools.partial that "
                    "is given its module. Otherwise freeze it, or detach what it gives."
                )


class _Derivatives(TorchFunctionMode):
    """A hook's derivative by its copy of an output is taken by the output that the network used."""

    def __init__(self, originals: dict[Tensor, Tensor] | None) -> None:
        super().__init__()
        self._originals = originals

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            if self._originals is None:
                raise Obstacle("your loss takes a derivative itself")
            if function is torch.autograd.grad:
                args = args[0], [self._originals.get(tensor, tensor) for tensor in args[1]]
        return function(*args, **kwargs or {})


def _warn_of_constants(replaced: dict[str, Tensor], outputs: Tree) -> None:
    for option, term in replaced.items():
        name = "logp" if option == "policy_loss" else "value"
        if outputs[name].requires_grad and not term.requires_grad and term.any():
            log.warning(
                f"What {option} returns has no gradient, so it teaches nothing. Compute it from "
                f"outputs[{name!r}], and not from the batch alone or from detached tensors."
            )


def _leaves_behind(term: Tensor, ends: Iterable[Tensor]) -> Iterator[Tensor]:
    waiting, seen = [term.grad_fn], {end.grad_fn for end in ends}
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _checked(what: str, term: Any, batch: Tree, outputs: Tree) -> Tensor:
    shape = batch["target"].shape
    if not torch.is_tensor(term) or term.shape != shape:
        found = list(term.shape) if torch.is_tensor(term) else type(term).__name__
        raise UsageError(
            f"{what} is {found}, but it must be a tensor with one value a "
            f"sample, {list(shape)}. Leave the mean to the trainer."
        )
    # On a GPU this would wait. There the step is skipped, and several in a row name the term.
    if term.is_cpu and not math.isfinite(term.detach().sum()):
        real = term[batch["valid"]] if "valid" in batch else term
        # A network that has diverged is not the hook's fault: such steps are skipped.
        given = outputs["logp"], outputs["value"], batch["advantage"], batch["target"]
        if not real.isfinite().all() and all(tensor.isfinite().all() for tensor in given):
            raise UsageError(
                f"{what} holds {real[~real.isfinite()][0].item()}, though the network's outputs "
                f"are finite. It must be finite in all of {list(shape)}: guard logs and divisions."
            )
    return term.float()
