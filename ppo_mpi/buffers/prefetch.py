"""Prepare an iterable's next items on a background thread."""

import threading
import weakref
from collections.abc import Generator, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

from ppo_mpi.errors import UsageError

Item = TypeVar("Item")


def prefetched(iterable: Iterable[Item], depth: int) -> Generator[Item, None, None]:
    """Yield `iterable`'s items in order, with at most `depth` prepared ahead of the caller.

    Depth 0 starts no thread. An exception from `iterable` is raised here, after the items before
    it. Closing or dropping the generator waits for the item in progress and joins the thread.
    """
    if depth < 0:
        raise UsageError(f"prefetch={depth} is negative. Use 0 to turn prefetching off.")
    if depth == 0:
        yield from iterable
        return
    # SimpleQueue is re-entrant: the garbage collector may close us from any thread at any point.
    permits: SimpleQueue[None] = SimpleQueue()
    results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    stopping = threading.Event()
    thread = threading.Thread(
        target=_produce,
        args=(iter(iterable), permits, results, stopping),
        name="ppo_mpi-prefetch",
        daemon=True,
    )
    thread.start()
    # Also runs at exit: a daemon thread cut off inside a native call can abort the process.
    stop = weakref.finalize(thread, _stop, thread, permits, stopping)
    try:
        for _ in range(depth):
            permits.put(None)
        while True:
            item, error = results.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            permits.put(None)
            yield item
    finally:
        stop()


def _produce(
    items: Iterator[Any],
    permits: SimpleQueue[None],
    results: SimpleQueue[tuple[Any, BaseException | None]],
    stopping: threading.Event,
) -> None:
    try:
        while True:
            permits.get()
            if stopping.is_set():
                break
            results.put((next(items), None))
        if isinstance(items, Generator):
            items.close()
    except BaseException as error:
        results.put((None, error))


def _stop(thread: threading.Thread, permits: SimpleQueue[None], stopping: threading.Event) -> None:
    stopping.set()
    permits.put(None)
    if thread is not threading.current_thread():
        thread.join()
