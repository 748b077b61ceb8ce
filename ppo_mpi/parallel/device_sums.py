"""Sum shards' vectors that lie on a GPU. Ranks that have no NCCL between them go through hosts."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from ppo_mpi.errors import UsageError
from ppo_mpi.parallel.sums import tree_sum
from ppo_mpi.parallel.world import World, fold, leaves, subtrees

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


class DeviceSum:
    """Nothing leaves the device. Several ranks need torch's process group."""

    def __init__(self, world: World, shards: int, length: int, device: str) -> None:
        self._world, self._device = world, torch.get_device_module(device)
        self._rows = torch.zeros(len(world.shards_of(shards)), length, device=device)
        self._total = torch.zeros(length, device=device)

    def rows(self) -> Tensor:
        return self._rows

    def total(self) -> Tensor:
        own = range(len(self._rows))
        self._total.copy_(fold(own, dict(zip(leaves(own), self._rows, strict=True)), _added))
        self._world.pulse.beats += 1
        if self._world.size > 1:
            # Calls to a GPU return at once. Left to a later copy, the wait for a slow rank would
            # look to the watchdog like this one being stuck.
            self._device.synchronize()
            with self._world.pulse:
                dist.all_reduce(self._total)
                self._device.synchronize()
        return self._total


class StagedSum:
    """The ordered sum: a rank adds its own shards on the device, and only those sums travel."""

    def __init__(self, world: World, shards: int, length: int, device: str) -> None:
        own = world.shards_of(shards)
        self._nodes = subtrees(range(shards), own)
        self._on_host = tree_sum(world, shards, length, self._nodes)
        self._rows = torch.zeros(len(own), length, device=device)
        self._known = dict(zip(leaves(own), self._rows, strict=True))
        self._total = torch.zeros(length, device=device)

    def rows(self) -> Tensor:
        return self._rows

    def total(self) -> Tensor:
        for node, row in zip(self._nodes, self._on_host.rows(), strict=True):
            torch.from_numpy(row).copy_(fold(node, self._known, _added))
        return self._total.copy_(torch.from_numpy(self._on_host.total()))


def _added(pair: list[Tensor]) -> Tensor:
    return pair[0] + pair[1]
