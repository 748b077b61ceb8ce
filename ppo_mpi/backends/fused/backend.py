"""The fused backend: hands arrays to the kernels."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ppo_mpi.backends.fused import settings
from ppo_mpi.backends.fused.cache import load_kernels
from ppo_mpi.backends.interface import Acted, Objective, Slots, Update, Vector
from ppo_mpi.functional.trees import Tree
from ppo_mpi.models.mlp import MlpLayout
from ppo_mpi.models.spec import OBSERVATION_CLIP, ModelSpec
from ppo_mpi.spaces.observations import Observations

if TYPE_CHECKING:
    from torch import nn

_NO_MASK, _NO_NOISE = np.zeros((0, 0), bool), np.zeros((0, 0), np.float32)
_NONE = np.zeros(0, np.float32)


class FusedBackend:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._layout, self._kernels = spec, MlpLayout(spec), load_kernels()
        layout, config, action = self._layout, spec.config, spec.codecs.action
        self.size, self._width = layout.size, action.width
        nets = [layout.policy, layout.value]
        self._nets = np.array(
            [[(x.inputs, x.outputs, x.start, x.bias_start) for x in net] for net in nets], np.int64
        )
        self._stack = _aligned_rows(len(self._kernels.VECTORS), self.size)
        self._vectors = dict(zip(self._kernels.VECTORS, self._stack[:, : self.size], strict=True))
        block = self._kernels.BLOCK * int(self._nets[..., :2].max())
        work = _aligned_rows(len(layout.policy) + 5, block)
        work[-1] = 1
        features = spec.codecs.observation.features
        self._normalizer = np.array([[0] * features, [1] * features], np.float32)
        limit = OBSERVATION_CLIP if config.normalize_obs else np.inf
        is_relu = spec.network.policy.activation == "relu"
        self._settings = settings.of_model(self.size, action.continuous, is_relu, limit)
        sizes = np.array(action.sizes, np.int64)
        lines = _aligned_rows(self._kernels.LINES, self._kernels.BLOCK)
        self._model = self._nets, sizes, self._stack, work, lines, self._normalizer, self._settings
        self._saved = ["weights", "policy_mean", "policy_square"]
        self._saved += ["proximal"] if config.has_ewma else []
        self._module_is_out = False
        self.notices: list[str] = []
        self.load_vectors({"weights": layout.initial_weights()})

    @cached_property
    def module(self) -> "nn.Module":
        import torch

        from ppo_mpi.backends.autograd import seeded
        from ppo_mpi.models.actor_critic import ActorCritic

        with seeded(0):
            module = ActorCritic(self._spec)
        shared = {name: torch.from_numpy(array) for name, array in self.tensors().items()}
        module.load_state_dict(shared, assign=True)
        self._module_is_out = True
        return module

    def initial_memory(self, count: int) -> None:
        return None

    def act(
        self, obs: Observations, noise: np.ndarray | None, memory: np.ndarray | None, key: int
    ) -> Acted:
        count = len(obs["vector"])
        action = np.empty((count, self._width), np.float32)
        logp, value = np.empty((2, count), np.float32)
        self.act_into(obs, _NO_NOISE if noise is None else noise, None, key, (action, logp, value))
        return Acted(action, logp, value, None)

    def act_into(
        self, obs: Observations, noise: np.ndarray, memory: np.ndarray | None, key: int, out: Slots
    ) -> None:
        seen = obs["vector"], obs.get("mask", _NO_MASK), noise, True
        self._kernels.act(*(self._current() + seen + out))

    def score(self, obs: Observations, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logp, value = np.empty((2, len(action)), np.float32)
        vector, mask = obs["vector"], obs.get("mask", _NO_MASK)
        self._kernels.act(*self._current(), vector, mask, _NO_NOISE, False, action, logp, value)
        return logp, value

    def place(self, rows: Tree) -> Tree:
        return rows

    def infer(self, rows: Tree, *names: str) -> dict[str, np.ndarray]:
        found = dict(zip(("logp", "value"), self.score(rows["obs"], rows["action"]), strict=True))
        return {name: found[name] for name in names}

    def gradient(
        self, rows: Tree, objective: Objective, out: Vector, key: int
    ) -> tuple[float, dict[str, float]]:
        obs, proximal = rows["obs"], rows.get("logp_proximal", _NONE)
        policy, value, entropy, kl, beyond = self._kernels.gradient(
            *self._current(),
            obs["vector"],
            obs.get("mask", _NO_MASK),
            rows["action"],
            rows["logp"],
            rows["value"],
            rows["advantage"],
            rows["target"],
            proximal,
            rows.get("importance", _NONE),
            settings.of_objective(objective, proximal is not _NONE),
            out,
        )
        return len(rows["logp"]), {
            "loss_policy": policy,
            "loss_value": value,
            "entropy": entropy,
            "approx_kl": kl,
            "clip_fraction": beyond,
        }

    def apply(self, total: Vector, count: float, update: Update) -> float:
        return self._kernels.apply(
            self._nets,
            self._stack,
            self._settings,
            total,
            float(count),
            *update.bias_corrected(),
            update.max_norm,
            1 - update.lr * update.weight_decay,
            update.ewma_share,
        )

    def set_normalizer(self, mean: np.ndarray, scale: np.ndarray) -> None:
        self._normalizer[0], self._normalizer[1] = mean, scale

    def vectors(self) -> dict[str, np.ndarray]:
        return {name: self._vectors[name] for name in self._saved}

    def load_vectors(self, vectors: dict[str, np.ndarray]) -> None:
        for name, vector in vectors.items():
            self._vectors[name][:] = vector
        self._kernels.refresh(self._nets, self._stack, True)

    def optimizer_state(self) -> dict[str, object]:
        return {}

    def load_optimizer_state(self, state: dict[str, object]) -> None:
        pass

    def tensors(self) -> dict[str, np.ndarray]:
        normalizer = {"obs_mean": self._normalizer[0], "obs_scale": self._normalizer[1]}
        return normalizer | self._layout.views(self._vectors["weights"])

    def load_tensors(self, tensors: dict[str, np.ndarray]) -> None:
        for name, view in self.tensors().items():
            view[...] = tensors[name]
        self.load_vectors({})

    def _current(self) -> tuple[np.ndarray, ...]:
        if self._module_is_out:  # whoever holds it may have written to the weights
            self._kernels.refresh(self._nets, self._stack, False)
        return self._model


def _aligned_rows(rows: int, length: int) -> np.ndarray:
    """Zeros whose rows start on cache lines, an odd number of lines apart so that they do not
    compete for the same cache sets."""
    width = (-(-length // 16) | 1) * 16
    memory = np.zeros(rows * width + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + rows * width].reshape(rows, width)
