"""Pick a backend, and say why."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ppo_mpi.backends.interface import Backend, CompileError
from ppo_mpi.backends.reference import edited_file
from ppo_mpi.config import OPTIONS
from ppo_mpi.errors import UsageError
from ppo_mpi.models.graph import graph_of, initial_tensors
from ppo_mpi.models.spec import ModelSpec
from ppo_mpi.options.naming import name_of

# The kinds of part in `Network.parts` that the kernels have. Any other goes to torch.
_FUSED_PARTS = {
    *("dual", "shared", "detached", "auxiliary value", "model"),
    *("tanh", "relu", "elu", "silu", "gelu", "layer_norm", "gru", "lstm"),
    *("gaussian head", "tanh head", "beta head"),
}


def choose_backend(spec: ModelSpec) -> tuple[str, str]:
    """The backend's name, and the reason for it."""
    config, obstacle = spec.config, next(_beyond_the_kernels(spec), None)
    if not obstacle and config.backend == "torch":
        return "torch", "as asked"
    try:
        obstacle = obstacle or _trial(spec)
    except CompileError as error:
        if config.backend == "fused":
            raise UsageError(f"backend=fused cannot start: {error}. Use --backend torch.") from None
        return "torch", str(error)
    if obstacle and config.backend == "fused":
        raise UsageError(f"backend=fused cannot be combined with {obstacle}. Use --backend torch.")
    if obstacle:
        return "torch", f"the fused kernels do not cover {obstacle}"
    if config.model:
        return "fused", "your model, traced and checked against autograd"
    return "fused", "the kernels cover this network"


def _beyond_the_kernels(spec: ModelSpec) -> Iterator[str]:
    yield from (words for kind, words in spec.network.parts().items() if kind not in _FUSED_PARTS)
    for name, option in OPTIONS.items():
        if not option.fused and spec.config.is_set(name):
            yield f"{name}={name_of(getattr(spec.config, name))}" if option.choices else name
    if path := edited_file():
        yield f"your edit to {path}"


def _trial(spec: ModelSpec) -> str | None:
    """Compile the kernels that the run needs. Returns what stands in their way."""
    try:
        from ppo_mpi.backends.fused.backend import FusedBackend
    except Exception as error:  # Numba is missing, or its inner parts have changed
        raise CompileError(error) from error
    if not spec.config.model:
        graph = graph_of(spec)
        if not (obstacle := _too_wide(spec, graph.shapes.values())):
            with suppress(MemoryError):  # the task refuses such a network, with the remedy
                FusedBackend(spec, graph, {})
        return obstacle
    from ppo_mpi.backends.fused.tracing import Obstacle
    from ppo_mpi.backends.fused.user_code import UserCodeBackend

    try:
        backend = UserCodeBackend(spec)
        backend.check_against_autograd()
    except Obstacle as found:
        return f"model={name_of(spec.config.model)}, in which {found}"
    return _too_wide(spec, (tensor.shape for tensor in backend.tensors().values()))


def _too_wide(spec: ModelSpec, shapes: Iterable[tuple[int, ...]]) -> str | None:
    """The kernels' product does not pack its operands, which pays only while they fit a cache."""
    for shape in shapes if spec.config.backend == "auto" else ():
        if len(shape) == 2 and min(shape) >= 512 and math.prod(shape) > 2**19:
            return f"a layer of {shape[0]} × {shape[1]} weights at torch's speed"
    return None


def cpu_lacks_bfloat16() -> bool:
    """False where it cannot be told, as on some Arm systems."""
    from llvmlite import binding

    try:
        features = {name for name, present in binding.get_host_cpu_features().items() if present}
    except RuntimeError:
        return False
    return "sse2" in features and not features & {"avx512bf16", "amx-bf16"}


def make_backend(
    name: str, spec: ModelSpec, host_rank: int = 0, shards: range | None = None
) -> Backend:
    config = spec.config
    if name == "torch":
        from ppo_mpi.backends.torch_backend import actor_critic_backend

        return actor_critic_backend(spec, host_rank, shards)
    if config.model or config.has_loss_hook or config.optimizer != "adam":
        from ppo_mpi.backends.fused.user_code import UserCodeBackend

        return UserCodeBackend(spec)
    from ppo_mpi.backends.fused.backend import FusedBackend

    backend = FusedBackend(spec, graph_of(spec), {})
    backend.load_tensors(backend.tensors() | initial_tensors(spec))
    return backend
