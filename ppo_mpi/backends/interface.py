"""What the trainer asks of a backend."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from ppo_mpi.functional.moments import Moments
from ppo_mpi.functional.trees import Tree
from ppo_mpi.spaces.observations import Observations

ADAM_BETAS = (0.9, 0.999)

# Contiguous arrays for an Acted's action, logp and value.
Slots = tuple[np.ndarray, np.ndarray, np.ndarray]


class Acted(NamedTuple):
    action: np.ndarray
    logp: np.ndarray
    value: np.ndarray
    memory: np.ndarray | None


class Objective(NamedTuple):
    """loss = policy + vf_coef·value − ent_coef·entropy + kl_coef·½(log ratio)².

    The proximal policy is the moving average if `ewma`, else the minibatch's `logp_proximal`,
    else the behaviour policy. A minibatch's `importance` weights its rows' losses.
    """

    clip: float = 0.2
    value_clip: float | None = None
    vf_coef: float = 0.5
    ent_coef: float = 0.0
    kl_coef: float = 0.0
    ewma: bool = False
    # Not None in PPG's auxiliary phase, which has its own loss.
    clone_coef: float | None = None


class Update(NamedTuple):
    """One Adam step. Its bias corrections are already folded into the first two figures."""

    step_size: float
    epsilon: float
    max_norm: float
    # The new weights' share in the moving average; 0 leaves it alone.
    ewma_share: float = 0.0
    # Each phase has Adam moments of its own.
    phase: str = "policy"


class Backend(Protocol):
    name: str
    size: int  # of the flat vector of trained weights

    @property
    def module(self) -> Any:
        """The torch.nn.Module, whose parameters view the flat vector."""

    def initial_memory(self, count: int) -> np.ndarray | None: ...

    def act(
        self, obs: Observations, noise: np.ndarray | None, memory: np.ndarray | None, key: int
    ) -> Acted:
        """With no noise, the most likely action. `key` seeds a model that draws random numbers."""

    def act_into(
        self, obs: Observations, noise: np.ndarray, memory: np.ndarray | None, key: int, out: Slots
    ) -> np.ndarray | None:
        """`act`, writing into the caller's arrays. Returns the memory."""

    def score(self, obs: Observations, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(log-probability, value) of stored steps, for a policy with no memory."""

    def place(self, rows: Tree) -> Tree:
        """A tensordict of arrays in the form, and on the device, that `gradient` reads."""

    def gradient(
        self, rows: Tree, objective: Objective, out: Any, key: int
    ) -> tuple[float, dict[str, float]]:
        """Write the sum of the rows' gradients to `out`. Returns their weight and loss sums."""

    def apply(self, total: Any, count: float, update: Update) -> float:
        """Divide once, clip, and step. Returns the norm; if that is not finite, nothing changed."""

    def set_normalizer(self, mean: np.ndarray, scale: np.ndarray) -> None: ...

    def vectors(self) -> dict[str, np.ndarray]:
        """The flat weights, Adam's moments and the moving average. They may be views."""

    def load_vectors(self, vectors: dict[str, np.ndarray]) -> None:
        """Set those that are given."""

    def tensors(self) -> dict[str, np.ndarray]:
        """The module's state by name, as a policy file holds it. They may be views."""

    def load_tensors(self, tensors: dict[str, np.ndarray]) -> None: ...


def use_moments(backend: Backend, moments: Moments) -> None:
    """Make the backend standardise observations with these moments."""
    scale = 1 / moments.deviation if moments.weight else 1
    backend.set_normalizer(np.asarray(moments.mean, np.float32), np.asarray(scale, np.float32))
