"""Join the ranks' GPUs in a process group of torch.distributed."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from ppo_mpi.errors import UsageError
from ppo_mpi.parallel.world import World

# The watchdog decides when a rank is stuck, and names it. NCCL would give up after ten minutes.
_NO_TIMEOUT = timedelta(days=20)


@contextmanager
def process_group(world: World, backend: str = "nccl") -> Iterator[None]:
    """Join torch's process group. Rank 0 picks a free port, and MPI tells the others."""
    if dist.is_initialized():  # as by the run's first policy
        yield
        return
    host = "127.0.0.1" if world.host_size == world.size else socket.gethostname()
    store = None
    if world.is_root:
        store = dist.TCPStore(host, 0, world.size, is_master=True, wait_for_workers=False)
    host, port = world.broadcast((host, store.port if store else 0))
    with world.pulse:
        store = store or dist.TCPStore(host, port, world.size)
        dist.init_process_group(
            backend, store=store, rank=world.rank, world_size=world.size, timeout=_NO_TIMEOUT
        )
    try:
        yield
    finally:
        dist.destroy_process_group()


def check_one_gpu_a_rank(world: World) -> None:
    # Where Slurm binds a GPU to each task, every rank sees one device, and they are all different.
    gpus = world.allgather(str(torch.cuda.get_device_properties().uuid))
    if len(set(gpus)) < world.size:
        raise UsageError(
            f"NCCL needs a GPU for each rank, but {world.size} ranks share {len(set(gpus))}. "
            "Start fewer ranks, or use --reduce ordered."
        )
