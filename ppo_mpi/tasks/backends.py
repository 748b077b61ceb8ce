"""Pick a backend, say why, and build it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import OPTIONS
from ppo_mpi.errors import UsageError
from ppo_mpi.kernels.edits import edited_file
from ppo_mpi.nets.backend import Backend, CompileError, Obstacle
from ppo_mpi.nets.network import ModelSpec, graph_of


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
    if spec.codecs.observation.images:
        yield "image observations"
    if spec.config.has_user_distribution:
        yield f"distribution={name_of(spec.config.distribution)}"
    for name, option in OPTIONS.items():
        if not option.fused and spec.config.is_set(name):
            yield f"{name}={name_of(getattr(spec.config, name))}" if option.choices else name
    if path := edited_file():
        yield f"your edit to {path}"


def _trial(spec: ModelSpec) -> str | None:
    """Compile the kernels that the run needs. Returns what stands in their way."""
    try:
        from ppo_mpi.kernels.audited import AuditedBackend
        from ppo_mpi.kernels.backend import FusedBackend
        from ppo_mpi.kernels.passes import CHOICES
    except Exception as error:  # Numba is missing, or its inner parts have changed
        raise CompileError(error) from error
    for name, covered in CHOICES.items():
        if (choice := getattr(spec.config, name)) not in covered:
            return f"{name}={choice}"
    if not spec.config.model:
        graph = graph_of(spec)
        if not (obstacle := _too_wide(spec, graph.shapes.values())):
            with suppress(MemoryError):  # the task refuses such a network, with the remedy
                FusedBackend(spec, graph)
        return obstacle
    try:
        backend = AuditedBackend(spec)
        backend.try_out()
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


def may_share_passes(spec: ModelSpec) -> bool:
    """Whether torch may act for several shards at once.

    A user's network may mix its rows, and whatever draws numbers needs each shard's own key.
    """
    is_plain = not spec.has_user_code and spec.config.has_log_std
    return is_plain or spec.config.device != "cpu"  # where equal bits are not promised


def make_backend(
    name: str, spec: ModelSpec, host_rank: int = 0, shards: range | None = None
) -> Backend:
    if name == "torch":
        from ppo_mpi.nets.torch_backend import TorchBackend

        return TorchBackend(spec, host_rank, shards)
    from ppo_mpi.kernels.audited import AuditedBackend

    return AuditedBackend(spec, shards)
