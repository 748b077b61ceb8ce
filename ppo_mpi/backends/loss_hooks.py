"""Call `policy_loss` and `extra_loss` on a minibatch, and hold them to their contracts."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ppo_mpi.backends import objective as losses
from ppo_mpi.backends.interface import Objective
from ppo_mpi.config import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.functional.trees import Tree
from ppo_mpi.metrics.columns import check_term_names
from ppo_mpi.models.user_modules import load_hook


class Loss:
    """The per-sample loss of either phase, with the user's parts in it."""

    def __init__(self, config: Config, as_user_sees: Callable[[Tree], Tree]) -> None:
        self._policy, self._extra = (load_hook(config, n) for n in ("policy_loss", "extra_loss"))
        self._as_user_sees = as_user_sees

    def __call__(self, batch: Tree, outputs: Tree, objective: Objective) -> losses.Terms:
        if objective.clone_coef is not None:
            return losses.auxiliary_phase_loss(batch, outputs, objective)
        terms = self.user_terms(batch, outputs, objective)
        policy = terms.pop("loss_policy", None)
        loss, figures = losses.policy_phase_loss(batch, outputs, objective, policy)
        return sum(terms.values(), loss), figures | terms

    def user_terms(self, batch: Tree, outputs: Tree, objective: Objective) -> dict[str, Tensor]:
        """Those of `extra_loss` by name, and that of `policy_loss` as "loss_policy"."""
        has_hook = self._policy is not None or self._extra is not None
        seen, found = self._as_user_sees(batch) if has_hook else batch, {}
        if self._policy is not None:
            returned = self._policy(seen | {"clip": objective.clip}, outputs)
            found["loss_policy"] = _checked("policy_loss", returned, batch, outputs)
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
        return found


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
