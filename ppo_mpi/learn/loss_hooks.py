"""Call `policy_loss` and `extra_loss` on a minibatch, and hold them to their contracts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ppo_mpi.base.messages import log
from ppo_mpi.base.trees import Tree
from ppo_mpi.config.columns import check_term_names
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.learn import losses
from ppo_mpi.nets.backend import is_auxiliary
from ppo_mpi.nets.user_modules import load_hook


class Loss:
    """The per-sample loss of either phase, with the user's parts in it."""

    def __init__(
        self, config: Config, as_user_sees: Callable[[Tree], Tree], trained: Iterable[Tensor]
    ) -> None:
        self._policy, self._extra = (load_hook(config, n) for n in ("policy_loss", "extra_loss"))
        self._as_user_sees, self._trained = as_user_sees, set(map(id, trained))
        self._unchecked = {"policy_loss", "extra_loss"}

    def __call__(self, batch: Tree, outputs: Tree, plan: Config) -> losses.Terms:
        if is_auxiliary(batch):
            return losses.auxiliary_phase_loss(batch, outputs, plan)
        terms = self.user_terms(batch, outputs, plan)
        policy = terms.pop("loss_policy", None)
        loss, figures = losses.policy_phase_loss(batch, outputs, plan, policy)
        return sum(terms.values(), loss), figures | terms

    def user_terms(self, batch: Tree, outputs: Tree, plan: Config) -> dict[str, Tensor]:
        """Those of `extra_loss` by name, and that of `policy_loss` as "loss_policy"."""
        has_hook = self._policy is not None or self._extra is not None
        seen, found = self._as_user_sees(batch) if has_hook else batch, {}
        if self._policy is not None:
            returned = self._policy(seen | {"clip": plan.clip}, outputs)
            found["loss_policy"] = _checked("policy_loss", returned, batch, outputs)
            self._check_parameters("policy_loss", [returned])
        if self._extra is None:
            return found
        terms = self._extra(seen, outputs)
        if not isinstance(terms, Mapping):
            raise UsageError(
                f"extra_loss returned a {type(terms).__name__}. Return a dict of per-sample terms, "
                f"each {list(batch['target'].shape)}."
            )
        check_term_names("extra_loss", terms)
        for name, term in terms.items():
            found[name] = _checked(f"extra_loss term {name!r}", term, batch, outputs)
        self._check_parameters("extra_loss", terms.values())
        return found

    def _check_parameters(self, option: str, terms: Iterable[Tensor]) -> None:
        """Once: a parameter outside the flat vector would stay as it is, and nobody would know."""
        if option not in self._unchecked:
            return
        self._unchecked.remove(option)
        stray = next((p for p in _parameters_behind(terms) if id(p) not in self._trained), None)
        if stray is not None:
            log.warning(
                f"{option} depends on a parameter of shape {list(stray.shape)} that the "
                "trainer does not know, so it does not train. Make the hook a torch module that "
                "holds it, or freeze it with requires_grad_(False)."
            )


def _parameters_behind(terms: Iterable[Tensor]) -> Iterator[Tensor]:
    waiting, seen = [term.grad_fn for term in terms], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), torch.nn.Parameter):
                yield leaf


def _checked(what: str, term: Any, batch: Tree, outputs: Tree) -> Tensor:
    shape = batch["target"].shape
    if not torch.is_tensor(term) or term.shape != shape:
        found = list(term.shape) if torch.is_tensor(term) else type(term).__name__
        raise UsageError(
            f"{what} is {found}, but it must be a tensor with one value a "
            f"sample, {list(shape)}. Leave the mean to the trainer."
        )
    if not term.detach().sum().isfinite():
        real = term[batch["valid"]] if "valid" in batch else term
        # A network that has diverged is not the hook's fault: such steps are skipped.
        given = outputs["logp"], outputs["value"], batch["advantage"], batch["target"]
        if not real.isfinite().all() and all(tensor.isfinite().all() for tensor in given):
            raise UsageError(
                f"{what} holds {real[~real.isfinite()][0].item()}, though the network's outputs "
                f"are finite. It must be finite in all of {list(shape)}: guard logs and divisions."
            )
    return term.float()
