"""What the trainer asks of a backend: to act, and to learn."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from ppo_mpi.base.trees import Tree
from ppo_mpi.config.options import Config
from ppo_mpi.nets.codecs import Observations
from ppo_mpi.nets.user_modules import UserOptimizer

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ppo_mpi.nets.soap import Soap
    from ppo_mpi.parallel.sums import HostSum
    from ppo_mpi.parallel.world import World

ADAM_BETAS = (0.9, 0.999)
# After its gradient, a shard's vector carries the figures that decide what the step does: its
# weight, its KL sum, its estimate of the gradient variance with a 1 if it has one, and a 1 if
# it comes from the kernels.
TRAILER = 5
# Parts of a minibatch that `advantages` may bring: a target for each of the critic's outputs, and
# the fields of the user's own, which lie apart so that they may have any name.
EVERY_TARGET, OWN_FIELDS = "every target", "own fields"

# A flat gradient. It is a tensor where the sum over shards stays on the device.
Vector: TypeAlias = "np.ndarray | Tensor"
# Contiguous arrays for an Acted's action, logp and value.
Slots = tuple[np.ndarray, np.ndarray, np.ndarray]
# A float; or a tensor of one, which stays on its GPU so that nobody waits for it.
Number: TypeAlias = Any
# A share's weight, and its loss sums.
Sums = tuple[Number, dict[str, Number]]


class Obstacle(Exception):
    """The kernels would not give the plain code's result. Its text says why."""


class CompileError(RuntimeError):
    def __init__(self, cause: BaseException) -> None:
        line = next(iter(str(cause).strip().splitlines()), "")
        super().__init__(
            f"the fused kernels could not be compiled ({type(cause).__name__}: {line})"
        )


class Acted(NamedTuple):
    action: np.ndarray
    logp: np.ndarray
    value: np.ndarray
    memory: np.ndarray | None


def is_auxiliary(fields: Collection[str]) -> bool:
    """Whether a minibatch with these fields is of PPG's auxiliary phase, which has its own loss."""
    return "old_params" in fields


def lacks_proximal(fields: Collection[str], plan: Config) -> bool:
    """Whether the backend must work out `logp_proximal`, from the moving average of the weights."""
    return plan.has_ewma and not ("logp_proximal" in fields or is_auxiliary(fields))


class Update(NamedTuple):
    """One step of the optimiser."""

    lr: float
    # Counted from 1 in each phase, which has an optimiser state of its own.
    step: int = 1
    phase: str = "policy"
    epsilon: float = 1e-5
    max_norm: float = math.inf
    weight_decay: float = 0.0
    # The new weights' share in the moving average; 0 leaves it alone.
    ewma_share: float = 0.0

    def bias_corrected(self) -> tuple[float, float]:
        """Adam's step size and epsilon, with both of its bias corrections folded in."""
        spread = math.sqrt(1 - ADAM_BETAS[1] ** self.step)
        return self.lr * spread / (1 - ADAM_BETAS[0] ** self.step), self.epsilon * spread


class Actor(Protocol):
    """A network, as those who play with it see it."""

    # Whether it is on the kernels at present, where a row's bits do not depend on other rows.
    is_compiled: bool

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

    def set_normalizer(self, mean: np.ndarray, scale: np.ndarray) -> None: ...


@runtime_checkable
class NativeActor(Protocol):
    """An actor that compiled code can call, while it `is_compiled`."""

    def native_act(self) -> tuple[int, int]:
        """The addresses of a C function and of its model, to be asked for before each rollout.

        void act(model, obs, mask, noise, memory, key, rows, action, logp, value) takes int64s. The
        arrays are given by address, or 0 where there is none, and the memory changes in place.
        """


class Trainable(Protocol):
    """A network, as the learner sees it."""

    size: int  # of the flat vector of trained weights; `follow` may change it
    # None for Adam, whose state is among the `vectors`.
    optimizer: "UserOptimizer | Soap | None"

    @property
    def module(self) -> "nn.Module":
        """Its parameters view the flat vector."""

    def follow(self) -> bool:
        """After user code: take up what it did to the model. True if that calls for an audit."""

    def place(self, rows: Tree) -> Tree:
        """A tensordict of arrays in the form, and on the device, that `gradients` reads."""

    def infer(self, rows: Tree, *names: str) -> dict[str, np.ndarray]:
        """Those of the network's outputs that the losses read, for any number of rows."""

    def gradients(
        self, shares: Sequence[Tree], plan: Config, outs: Sequence[Vector], keys: Sequence[int]
    ) -> list[Sums]:
        """Write the sum of each share's gradients to its `out`, which may be longer than `size`.

        The loss is that of `learn/losses.py`, with the coefficients of `plan`. A share's bits do
        not depend on the other shares.
        """

    def apply(self, total: Vector, count: Number, update: Update) -> Number:
        """Divide once, clip, and step. Returns the norm; if that is not finite, nothing changed."""

    def vectors(self) -> dict[str, np.ndarray]:
        """The flat weights, Adam's moments and the moving average. They may be views."""

    def largest_weight(self) -> float:
        """By its size; NaN if any is."""

    def load_vectors(self, vectors: dict[str, np.ndarray]) -> None:
        """Set those that are given."""

    def tensors(self) -> dict[str, np.ndarray]:
        """The module's state by name, as a policy file holds it. They may be views."""

    def load_tensors(self, tensors: dict[str, np.ndarray]) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """What has become of the model, beside its tensors. It is loaded before those."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Rules(NamedTuple):
    """For an epoch's steps, of which `update` is the first."""

    update: Update
    # Steps between measurements of the noise, or 0; the steps so far; the most rows of a half.
    noise: tuple[int, int, int]
    # The KL to count from, or NaN for that of the first step; and how far it may go from there.
    kl: tuple[float, float]
    # The moving average's decay, and its weight so far.
    ewma: tuple[float, float]


class Taken(NamedTuple):
    # For each step: its norm, its count, its sum of variances, and how many shards gave one.
    steps: np.ndarray
    # What has become of these two of the rules.
    kl_base: float
    ewma_weight: float


class Epochs(Protocol):
    """Takes gradient steps with no Python between them, as `learn/steps.py` would."""

    def begin(
        self,
        data: Sequence[Tree],
        orders: Sequence[np.ndarray],
        sizes: np.ndarray,
        plan: Config,
        rules: Rules,
    ) -> None:
        """For each of this rank's shards: its rows, their order, and its shares' sizes."""

    def take(self, steps: int) -> None:
        """Collective. If it takes fewer, the next one's sum over the shards is found already."""

    def taken(self) -> Taken:
        """To be called after each `take`, even one that was interrupted."""

    def end(self) -> tuple[tuple[str, ...], np.ndarray]:
        """Names, and for each step taken and each shard those sums; the weight comes last."""


@runtime_checkable
class Audited(Protocol):
    """A Trainable that restates the plain torch code, and runs that instead once they differ."""

    is_compiled: bool

    def epochs(self, summed: "HostSum", world: "World") -> Epochs | None:
        """Collective, as each step then is. None if the user's code has a part in each step."""

    def variance_from_halves(
        self, first: Vector, first_count: int, whole: Vector, count: int
    ) -> float:
        """As in `learn/adaptive.py`, with the bits that `Epochs` finds."""

    def audit(self, share: Tree, plan: Config) -> str | None:
        """How the two differ on this share of a policy phase, if they do."""

    def step_aside(self, reason: str) -> None: ...


class Backend(Actor, Trainable, Protocol):
    """An actor-critic, which does both."""
