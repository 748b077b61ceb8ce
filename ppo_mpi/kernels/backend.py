"""The fused backend: hands arrays to tapes of kernel calls."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from ppo_mpi.base.trees import Tree
from ppo_mpi.config.options import Config
from ppo_mpi.kernels import blocks, passes
from ppo_mpi.kernels.epoch import CompiledEpochs
from ppo_mpi.kernels.losses import MOST_FIGURES, Learning
from ppo_mpi.kernels.meeting import Meeting
from ppo_mpi.kernels.tape import NOTHING
from ppo_mpi.kernels.weights import Model
from ppo_mpi.nets.backend import Acted, Slots, Sums, Update, Vector, lacks_proximal
from ppo_mpi.nets.codecs import Observations
from ppo_mpi.nets.network import Graph, ModelSpec
from ppo_mpi.nets.soap import Soap
from ppo_mpi.nets.user_modules import UserOptimizer
from ppo_mpi.parallel.sums import HostSum
from ppo_mpi.parallel.world import World

_WIDE = "params", "features", "values"


class FusedBackend:
    def __init__(self, spec: ModelSpec, graph: Graph) -> None:
        """Its flat vectors start at zero."""
        self._spec, self._graph, self._model = spec, graph, Model(spec, graph)
        self._acting = cache(partial(passes.acting, self._model))
        self._inferring = cache(partial(passes.inferring, self._model))
        self._learning = cache(partial(Learning, self._model))
        self._figures = np.zeros((0, MOST_FIGURES), np.float32)
        self._figure_rows = list(self._figures)
        self.size, self.is_compiled, self._is_shared = self._graph.size, True, False
        if spec.config.optimizer == "soap":
            self._model.soap = Soap([(graph.starts[name], s) for name, s in graph.shapes.items()])
        self.optimizer: UserOptimizer | Soap | None = self._model.soap
        self._compile()

    def initial_memory(self, count: int) -> np.ndarray | None:
        size = self._graph.memory_size
        return np.zeros((count, size), np.float32) if size else None

    def act(
        self, obs: Observations, noise: np.ndarray | None, memory: np.ndarray | None, key: int
    ) -> Acted:
        count = len(obs["vector"])
        action = np.empty((count, self._spec.codecs.action.width), np.float32)
        logp, value = np.empty((2, count), np.float32)
        memory = self.act_into(obs, noise, memory, key, (action, logp, value))
        return Acted(action, logp, value, memory)

    def act_into(
        self,
        obs: Observations,
        noise: np.ndarray | None,
        memory: np.ndarray | None,
        key: int,
        out: Slots,
    ) -> np.ndarray | None:
        self._catch_up()
        memory = None if memory is None else memory.copy()
        given = NOTHING if noise is None else noise, NOTHING if memory is None else memory
        tape = self._acting("mask" in obs, noise is not None)
        tape.run([obs["vector"], obs.get("mask", NOTHING), *given, *out])
        return memory

    def native_act(self) -> tuple[int, int]:
        """The addresses of `blocks.act` and of its model. Ask again after the weights change."""
        self._catch_up()
        return blocks.act.address, self._acting(self._spec.masked, True).address

    def score(self, obs: Observations, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = self.infer({"obs": obs, "action": action}, "logp", "value")
        return found["logp"], found["value"]

    def place(self, rows: Tree) -> Tree:
        return rows

    def infer(self, rows: Tree, *names: str, vector: str = "weights") -> dict[str, np.ndarray]:
        self._catch_up()
        obs = rows["obs"]
        tape, widths = self._inferring(_steps_of(obs), "mask" in obs, vector, names)
        shape = obs["vector"].shape[:-1]
        found = {
            name: np.empty((*shape, width) if name in _WIDE else shape, np.float32)
            for name, width in zip(names, widths, strict=True)
        }
        read = [rows[name] for name in list(tape.arrays)[2 : -len(names)]]
        tape.run([obs["vector"], obs.get("mask", NOTHING), *read, *found.values()])
        return found

    def gradients(
        self, shares: Sequence[Tree], plan: Config, outs: Sequence[Vector], keys: Sequence[int]
    ) -> list[Sums]:
        if len(self._figures) < len(shares):
            self._figures = np.zeros((len(shares), MOST_FIGURES), np.float32)
            self._figure_rows = list(self._figures)
        # Only a shard with padding has `valid`, so the shares may need different tapes.
        calls: dict[Learning, list[Any]] = {}
        fields = None
        for share, figures, out in zip(shares, self._figure_rows, outs, strict=False):
            if share.keys() != fields:
                fields, learning = share.keys(), self._learning_for(share, plan)
                arrays = calls.setdefault(learning, [])
            arrays += *learning.arrays_of(share), figures, out
        for learning, arrays in calls.items():
            learning.tape.run(arrays)
        return [
            (
                int(np.count_nonzero(share["valid"])) if "valid" in share else share["target"].size,
                dict(zip(learning.figures, sums, strict=False)),
            )
            for share, sums in zip(shares, self._figures.tolist(), strict=False)
        ]

    def apply(self, total: Vector, count: float, update: Update) -> float:
        return self._model.step(total, count, update)

    def epochs(self, summed: HostSum, world: World) -> CompiledEpochs | None:
        config, meeting = self._spec.config, Meeting(world)
        self._model.share_steps(meeting)
        if config.has_loss_hook or config.has_own_optimizer:
            return None
        return CompiledEpochs(self._model, self._learning_for, summed, meeting)

    def variance_from_halves(
        self, first: Vector, first_count: int, whole: Vector, count: int
    ) -> float:
        self._model.halves[:2] = first_count, count
        self._model.variance.run([first, whole])
        return self._model.halves.item(2)

    def set_normalizer(self, mean: np.ndarray, scale: np.ndarray) -> None:
        self._model.normalizer[0], self._model.normalizer[1] = mean, scale

    def vectors(self) -> dict[str, np.ndarray]:
        config, names = self._spec.config, ["weights", "policy_mean", "policy_square"]
        names += ["proximal"] if config.has_ewma else []
        names += ["auxiliary_mean", "auxiliary_square"] if config.has_auxiliary_phase else []
        return {name: self._model.vectors[name] for name in names}

    def largest_weight(self) -> float:
        return float(np.abs(self.vectors()["weights"]).max())

    def load_vectors(self, vectors: dict[str, np.ndarray]) -> None:
        for name, vector in vectors.items():
            self._model.vectors[name][:] = vector
        self._model.refresh("weights")
        if "proximal" in vectors:
            self._model.refresh("proximal")

    def tensors(self) -> dict[str, np.ndarray]:
        normalizer = dict(zip(("obs_mean", "obs_scale"), self._model.normalizer, strict=True))
        return normalizer | self._graph.views(self._model.vectors["weights"])

    def load_tensors(self, tensors: dict[str, np.ndarray]) -> None:
        for name, view in self.tensors().items():
            view[...] = tensors[name]
        self.load_vectors({})

    def _learning_for(self, rows: Tree, plan: Config) -> Learning:
        self._catch_up()
        obs, ewma = rows["obs"], lacks_proximal(rows, plan)
        learning = self._learning(_steps_of(obs), "mask" in obs, tuple(rows), ewma)
        learning.aim_at(plan)
        return learning

    def _catch_up(self) -> None:
        if self._is_shared:  # whoever holds the torch module may have written to the weights
            self._model.refresh("weights")

    def _compile(self) -> None:
        """Now, while the run allows for a long wait."""
        config, masked = self._spec.config, self._spec.masked
        self._acting(masked, True)
        self._acting(False, False)
        self._model.stepping(Update(0.0, ewma_share=config.has_ewma))
        CompiledEpochs.compile(self._model)
        fields = ["valid"] if config.recurrent else []
        Learning(self._model, 1, masked, fields, ewma=False)
        if config.has_auxiliary_phase:
            Learning(self._model, 1, masked, [*fields, "old_params"], ewma=False)


def _steps_of(obs: Observations) -> int:
    vector = obs["vector"]
    return vector.shape[1] if vector.ndim == 3 else 1
