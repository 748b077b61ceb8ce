"""Jobs on several hosts, on one machine: real ranks told that they are apart, or threads."""

import queue
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import numpy as np

from ppo_mpi.parallel.world import World

_PATIENCE = 60


def spread(comm, host):
    """`comm`, on which this rank shares memory only with those that name the same host."""

    class Spread(type(comm)):
        def Split_type(self, kind, key=0):
            return self.Split(host, key)

    return Spread(comm)


class Wire:
    """One leader's communicator. It notes the bytes of each message that it sends."""

    def __init__(self, rank, queues):
        self.rank, self._queues, self.sent = rank, queues, []

    def Send(self, data, to):
        assert data.flags.c_contiguous
        self.sent.append(data.nbytes)
        self._queues[self.rank, to].put(data.copy())

    def Recv(self, data, source):
        assert data.flags.c_contiguous
        message = self._queues[source, self.rank].get(timeout=_PATIENCE)
        data[...] = message.reshape(data.shape)

    def Sendrecv(self, data, to, tag, received, source):
        self.Send(data, to)
        self.Recv(received, source)


class _Memory:
    def __init__(self, barrier, allocations):
        self.meet, self._allocations, self._count = barrier.wait, allocations, 0

    def allocate(self, size):
        self._count += 1
        return self._allocations.setdefault(self._count, np.zeros(size, np.uint8))


class _ThreadWorld(World):
    leaders = None

    def __init__(self, **facts):
        super().__init__()
        vars(self).update(facts)


def on_threads(ranks_of_hosts, action):
    """What `action(world)` returns on every rank, each a thread."""
    edges, worlds = list(accumulate(ranks_of_hosts, initial=0)), []
    queues = defaultdict(queue.SimpleQueue)
    for host, block in enumerate(range(*edge) for edge in pairwise(edges)):
        barrier, allocations = threading.Barrier(len(block), timeout=_PATIENCE), {}
        job = {"size": edges[-1], "block": block, "block_starts": edges[:-1]}
        for rank in block:
            shared = _Memory(barrier, allocations) if len(block) > 1 else None
            worlds.append(_ThreadWorld(rank=rank, shared=shared, leaders=Wire(host, queues), **job))
    with ThreadPoolExecutor(len(worlds)) as pool:
        return list(pool.map(action, worlds))
