"""Pick a backend, and say why."""

from ppo_mpi.backends.interface import Backend
from ppo_mpi.errors import UsageError
from ppo_mpi.models.spec import ModelSpec


def choose_backend(spec: ModelSpec) -> tuple[str, str]:
    """The backend's name, and the reason for it."""
    config = spec.config
    obstacles = {
        "image observations": spec.codecs.observation.images,
        "model": config.model,
        "extra_loss": config.extra_loss,
        f"recurrent={config.recurrent}": config.recurrent,
        f"algo={config.algo}": config.has_auxiliary_phase,
        f"networks={config.networks}": spec.networks != "dual",
        f"device={config.device}": config.device != "cpu",
        f"precision={config.precision}": config.precision != "fp32",
    }
    obstacle = next((name for name, present in obstacles.items() if present), None)
    if obstacle and config.backend == "fused":
        raise UsageError(f"backend=fused cannot be combined with {obstacle}. Use --backend torch.")
    if obstacle:
        return "torch", f"the fused kernels do not cover {obstacle}"
    if config.backend == "torch":
        return "torch", "as asked"
    return "fused", "an MLP policy on a CPU"


def cpu_lacks_bfloat16() -> bool:
    """False where it cannot be told, as on some Arm systems."""
    from llvmlite import binding

    try:
        features = {name for name, present in binding.get_host_cpu_features().items() if present}
    except RuntimeError:
        return False
    return "sse2" in features and not features & {"avx512bf16", "amx-bf16"}


def make_backend(name: str, spec: ModelSpec, host_rank: int = 0) -> Backend:
    if name == "fused":
        from ppo_mpi.backends.fused.backend import FusedBackend

        return FusedBackend(spec)
    from ppo_mpi.backends.autograd import actor_critic_backend

    return actor_critic_backend(spec, host_rank)
