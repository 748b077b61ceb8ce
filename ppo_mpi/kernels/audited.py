"""The fused backend as a run has it: held to the plain torch code, to which it can step aside.

Until a user's torch code is part of the run there is nothing to compare, and torch is not loaded.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ppo_mpi.base.messages import log
from ppo_mpi.base.trees import Tree
from ppo_mpi.config.options import Config
from ppo_mpi.kernels.backend import FusedBackend
from ppo_mpi.kernels.edits import edited_file, watch_for_patches
from ppo_mpi.nets.backend import Acted, Obstacle, Slots, Sums, Update, Vector, is_auxiliary
from ppo_mpi.nets.codecs import Observations
from ppo_mpi.nets.network import ModelSpec, graph_of, initial_tensors

if TYPE_CHECKING:
    from ppo_mpi.kernels.user_code import UserCode
    from ppo_mpi.nets.actor_critic import ActorCritic
    from ppo_mpi.nets.torch_backend import TorchBackend


class AuditedBackend(FusedBackend):
    def __init__(self, spec: ModelSpec, shards: range | None = None) -> None:
        """Raises an Obstacle if the kernels cannot run the model. `shards` act together."""
        config, self._spec, self._shards = spec.config, spec, shards
        self._code: UserCode | None = None
        self._patches, self._reason = watch_for_patches(in_classes=True), ""
        # Once the kernels have stepped aside.
        self.plain: TorchBackend | None = None
        if config.model or config.has_loss_hook or config.has_own_optimizer:
            code = self._built_code()
            super().__init__(spec, code.graph)
            self.optimizer = self.optimizer or code.plain.optimizer
            super().load_vectors(code.plain.vectors())
            self._share_memory_with(code)
        else:
            super().__init__(spec, graph_of(spec))
            self.load_tensors(self.tensors() | initial_tensors(spec))

    @property
    def code(self) -> "UserCode":
        return self._code or self._share_memory_with(self._built_code())

    @property
    def module(self) -> "ActorCritic":
        return self.code.plain.module

    def follow(self) -> bool:
        if self.plain:
            self.plain.follow()
            self.size = self.plain.size
            return False
        has_changed = bool(self._code and self._code.has_changed())
        if has_changed or self._patches.has_changed():
            self._patches = watch_for_patches(in_classes=not self._code)
            if path := edited_file():
                self.step_aside(f"{path} was patched")
        if has_changed and (difference := self.audit()):
            self.step_aside(difference)
        return has_changed

    def audit(self, share: Tree | None = None, plan: Config | None = None) -> str | None:
        if self._code and not self.plain:
            try:
                self._code.check_structure()
                if share and plan:
                    self._code.check_gradient(super().gradients, share, plan)
            except Obstacle as obstacle:
                return str(obstacle)
        return None

    def try_out(self) -> None:
        """Before there is data. Raises an Obstacle."""
        self.code.check_on_random_rows(super().gradients)

    def step_aside(self, reason: str) -> None:
        if not self.plain:
            self.plain, self._reason, self.is_compiled = self.code.plain, reason, False
            self.follow()
            log.warning(f"The run goes on in torch, which is slower than the kernels: {reason}.")

    def act_into(
        self,
        obs: Observations,
        noise: np.ndarray | None,
        memory: np.ndarray | None,
        key: int,
        out: Slots,
    ) -> np.ndarray | None:
        if self.plain and noise is not None:
            return self.plain.act_into(obs, noise, memory, key, out)
        return super().act_into(obs, noise, memory, key, out)

    def act(
        self, obs: Observations, noise: np.ndarray | None, memory: np.ndarray | None, key: int
    ) -> Acted:
        return self._playing().act(obs, noise, memory, key)

    def infer(self, rows: Tree, *names: str, vector: str = "weights") -> dict[str, np.ndarray]:
        if self.plain:
            return self.plain.infer(rows, *names)
        return super().infer(rows, *names, vector=vector)

    def score(self, obs: Observations, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._playing().score(obs, action)

    def gradients(
        self, shares: Sequence[Tree], plan: Config, outs: Sequence[Vector], keys: Sequence[int]
    ) -> list[Sums]:
        if self.plain:
            return self.plain.gradients(list(map(self.plain.copied, shares)), plan, outs, keys)
        if not self._spec.config.has_loss_hook or any(map(is_auxiliary, shares)):
            return super().gradients(shares, plan, outs, keys)
        try:
            return self.code.with_hooks(super().infer, super().gradients, shares, plan, outs, keys)
        except Obstacle as obstacle:
            self.step_aside(str(obstacle))
            return self.gradients(shares, plan, outs, keys)

    def apply(self, total: Vector, count: float, update: Update) -> float:
        if not (self.plain or self._spec.config.has_own_optimizer):
            return super().apply(total, count, update)
        norm = self.code.plain.apply(total, count, update)
        if update.ewma_share:
            self._model.refresh("proximal")
        return norm

    def set_normalizer(self, mean: np.ndarray, scale: np.ndarray) -> None:
        self._playing().set_normalizer(mean, scale)

    def vectors(self) -> dict[str, np.ndarray]:
        return self._holding().vectors()

    def load_vectors(self, vectors: dict[str, np.ndarray]) -> None:
        self._playing().load_vectors(vectors)

    def tensors(self) -> dict[str, np.ndarray]:
        return self._holding().tensors()

    def load_tensors(self, tensors: dict[str, np.ndarray]) -> None:
        self._holding().load_tensors(tensors)

    def state_dict(self) -> dict[str, Any]:
        state = self._code.plain.state_dict() if self._code else {}
        return state | ({"stepped_aside": self._reason} if self.plain else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self.code.plain.load_state_dict(state)
        if "stepped_aside" in state:
            self.step_aside(state["stepped_aside"])
        self.follow()

    def _playing(self) -> Any:
        return self.plain or super()

    def _holding(self) -> Any:
        """The torch modules, where there are any, have the last word on the weights."""
        return self._code.plain if self._code else super()

    def _built_code(self) -> "UserCode":
        from ppo_mpi.kernels.user_code import UserCode

        return UserCode(self._spec, self._shards)

    def _share_memory_with(self, code: "UserCode") -> "UserCode":
        code.share(super().vectors(), self._model.normalizer)
        self._code, self._is_shared, code.plain.optimizer = code, True, self.optimizer
        if not edited_file():  # or else the earlier watch has yet to tell of it
            self._patches = watch_for_patches(in_classes=False)
        return code
