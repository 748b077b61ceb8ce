import itertools
import subprocess
import sys
import threading

import pytest

from ppo_mpi import UsageError
from ppo_mpi.buffers.prefetch import prefetched


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "ppo_mpi-prefetch"]


@pytest.mark.parametrize("depth", [0, 1, 3, 50])
def test_items_come_in_order_and_the_thread_ends_with_them(depth):
    items = [None, ValueError("an item, not a failure"), *range(20)]
    assert list(prefetched(items, depth)) == items
    assert not workers()


@pytest.mark.parametrize(("depth", "on_caller"), [(0, True), (2, False)])
def test_only_a_positive_depth_uses_another_thread(depth, on_caller):
    (ident,) = prefetched((threading.get_ident() for _ in range(1)), depth)
    assert (ident == threading.get_ident()) == on_caller


def test_the_thread_runs_depth_items_ahead_and_closing_closes_the_source():
    made, ahead, closed = [], threading.Event(), threading.Event()

    def source():
        try:
            for number in itertools.count():
                made.append(number)
                if number == 3:
                    ahead.set()
                yield number
        finally:
            closed.set()

    items = source()
    stream = prefetched(items, 3)
    assert next(stream) == 0
    assert ahead.wait(10)
    stream.close()
    assert made == [0, 1, 2, 3]
    assert closed.is_set()
    assert not workers()


@pytest.mark.parametrize("failure", [KeyError("obs"), SystemExit(3)])
def test_a_failure_reaches_the_caller_as_it_is_after_the_items_before_it(failure):
    def source():
        yield 1
        raise failure

    stream = prefetched(source(), 3)
    assert next(stream) == 1
    with pytest.raises(type(failure)) as caught:
        next(stream)
    assert caught.value is failure
    assert not workers()


def test_a_stream_left_open_is_joined_at_exit():
    script = """
import atexit, itertools, threading
atexit.register(lambda: print(threading.active_count()))
from ppo_mpi.buffers.prefetch import prefetched
stream = prefetched(itertools.count(), 3)
next(stream)
print(threading.active_count())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, [b"2", b"1"], b"")


def test_a_negative_depth_is_refused():
    with pytest.raises(UsageError, match="prefetch=-1"):
        next(prefetched([1], -1))
