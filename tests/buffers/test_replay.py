import copy
import gc
import json
import subprocess
import sys
import threading

import numpy as np
import pytest

from ppo_mpi import UsageError
from ppo_mpi.base.trees import tree_map
from ppo_mpi.buffers import ReplayBuffer
from ppo_mpi.buffers.sampling import Sampler


def rows(start, stop):
    x = np.arange(start, stop)
    return {"x": x, "obs": {"v": np.stack([x, -x], 1).astype(np.float32)}, "done": x % 3 == 2}


def filled(capacity=8, count=8, **options):
    buffer = ReplayBuffer(capacity, **options)
    buffer.add(rows(0, count))
    return buffer


def plain(tree):
    return tree_map(lambda leaf: leaf.tolist() if isinstance(leaf, np.ndarray) else leaf, tree)


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "ppo_mpi-prefetch"]


def test_the_newest_rows_are_kept_through_adds_and_resizes():
    buffer = filled(5, 3)
    buffer.add(rows(3, 7))
    assert plain(buffer.contents()) == plain(rows(2, 7))
    buffer.add(rows(7, 20))
    buffer.resize(3)
    buffer.resize(6)
    buffer.add(rows(20, 22))
    assert plain(buffer.contents()) == plain(rows(17, 22))
    assert buffer.ids().tolist() == [17, 18, 19, 20, 21]
    assert (len(buffer), buffer.capacity) == (5, 6)


def test_the_buffer_shares_no_memory_with_its_input_or_output():
    given = rows(0, 4)
    buffer = ReplayBuffer(4)
    buffer.add(given)
    for tree in (given, buffer.contents(), buffer.sample(4)):
        tree["x"][:] = -1
    buffer.state_dict()["columns"][0][:] = -1
    assert plain(buffer.contents()) == plain(rows(0, 4))


def test_tensors_come_back_as_tensors_and_arrays_as_arrays():
    import torch
    from tensordict import TensorDict

    x = torch.arange(6.0, requires_grad=True)
    given = TensorDict({"x": x, "obs": {"half": x.bfloat16(), "t": x.expand(2, 6).T}}, [6])
    buffer = ReplayBuffer(6, prioritized=True, prefetch=2)
    buffer.add(given)
    restored = ReplayBuffer(6, prioritized=True)
    restored.load_state_dict(buffer.state_dict())
    for batch in (buffer.sample(9), restored.sample(9)):
        index = batch["index"]
        assert torch.equal(batch["x"], index.float())
        assert torch.equal(batch["obs"]["t"], index.float().expand(2, 9).T)
        assert torch.equal(batch["obs"]["half"], index.bfloat16())
        assert batch["obs"]["half"].dtype == torch.bfloat16
        assert batch["weight"].dtype == torch.float32
    buffer.update_priorities(torch.arange(6), (x == 4) * x)
    assert buffer.sample(3)["index"].tolist() == [4, 4, 4]
    buffer.close()

    mixed = ReplayBuffer(2)
    mixed.add({"obs": (np.ones(1), [torch.ones(1)]), "state": None})
    batch = mixed.sample(2)
    assert tree_map(type, batch) == {"obs": (np.ndarray, [torch.Tensor]), "state": None}


def test_numpy_use_imports_neither_torch_nor_mpi_and_an_open_buffer_lets_the_process_end():
    script = """
import sys, numpy as np
from ppo_mpi.buffers import ReplayBuffer
buffer = ReplayBuffer(4, prioritized=True, prefetch=3)
buffer.add({"x": np.ones(4)})
buffer.update_priorities(buffer.sample(2)["index"], [1, 2])
buffer.sample(2), buffer.sample(2), buffer.get_metrics()
assert not {"torch", "mpi4py"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("prioritized", [False, True])
def test_draws_match_their_probabilities(prioritized):
    buffer = filled(7, 10, prioritized=prioritized, seed=2**64)
    masses = np.ones(7)
    if prioritized:
        priorities = np.array([0.1, 1, 2, 3, 5, 20, 50])
        buffer.update_priorities(np.arange(3, 10), priorities)
        masses = priorities**0.6
    # The first row of each batch: independent across draws, and fair only if strata are shuffled.
    firsts = [buffer.sample(3)["x"][0] - 3 for _ in range(3000)]
    expected = 3000 * masses / masses.sum()
    chi_squared = ((np.bincount(firsts, minlength=7) - expected) ** 2 / expected).sum()
    assert chi_squared < 22.46  # the 99.9th percentile at 6 degrees of freedom


def test_draws_are_stratified_and_weighted_against_their_probability():
    buffer = ReplayBuffer(3, prioritized=True, alpha=0.5, beta=0.5)
    buffer.add(rows(0, 3), priorities=[1, 16, 0])
    batch = buffer.sample(50)
    assert np.bincount(batch["x"], minlength=3).tolist() == [10, 40, 0]
    assert batch["weight"].tolist() == np.where(batch["x"] == 0, 1, 0.5).tolist()
    buffer.beta = 1
    assert set(buffer.sample(50)["weight"]) == {1, 0.25}


def test_a_sequence_takes_nine_tenths_of_its_maximum_and_a_tenth_of_its_mean():
    buffer = ReplayBuffer(2, prioritized=True, alpha=1)
    buffer.add({"done": np.zeros((2, 2), bool)})
    buffer.update_priorities([0, 1], [[0, 10], [0.5, 0.5]])
    assert np.bincount(buffer.sample(100)["index"]).tolist() == [95, 5]


def test_evicted_rows_are_skipped_repeats_take_the_last_and_new_rows_the_top_priority():
    buffer = filled(3, 4, prioritized=True, alpha=1)
    buffer.update_priorities([0, 2, 2], [1000, 7, 3])
    buffer.add(rows(4, 5))
    assert np.bincount(buffer.sample(70)["x"]).tolist() == [0, 0, 30, 10, 30]


def test_all_zero_priorities_are_drawn_uniformly():
    buffer = filled(4, 6, prioritized=True)
    buffer.update_priorities(buffer.ids(), 0)
    batch = buffer.sample(100)
    assert (set(batch["x"]), set(batch["weight"])) == ({2, 3, 4, 5}, {1})


def test_draw_k_depends_on_the_seed_and_k_but_not_on_earlier_sizes():
    first, second, other = (filled(99, 99, prioritized=True, seed=seed) for seed in (1, 1, 2))
    first.sample(5), second.draw(0), other.sample(5)
    batch, (ids, weights) = first.sample(20), second.draw(20)
    assert plain([batch["x"], batch["weight"]]) == plain([ids, weights])
    assert ids.tolist() not in (other.sample(20)["x"].tolist(), first.sample(20)["x"].tolist())
    assert filled().draw(2)[1] is None


def exercise(buffer, seed, steps):
    """A seeded mix of every operation, with all that it returned."""
    generator, seen = np.random.default_rng(seed), []
    size = 4
    for action in generator.integers(14, size=steps):
        if action == 0:
            start = buffer.ids()[-1] + 1
            buffer.add(rows(start, start + generator.integers(12)))
        elif action == 1:
            size += 1
        elif action == 2:
            buffer.resize(generator.integers(1, 30))
        elif action == 3:
            seen.append(buffer.get_metrics())
        elif action == 4:
            seen.append(plain(buffer.draw(3)))
        elif action == 5:
            buffer.beta = generator.random()
        else:
            batch = buffer.sample(size)
            assert len(batch["x"]) == size
            seen.append(plain(batch))
            if action == 6 and "index" in batch:
                buffer.update_priorities(batch["index"], 5 * generator.random(size))
    return [*seen, plain(buffer.state_dict())]


@pytest.mark.parametrize("prioritized", [False, True])
def test_prefetch_changes_no_batch_and_no_metric(prioritized):
    with filled(prioritized=prioritized, prefetch=3) as buffer:
        assert exercise(buffer, 0, 400) == exercise(filled(prioritized=prioritized), 0, 400)


def test_a_new_batch_size_holds_at_once_under_prefetch():
    with filled(prefetch=3) as buffer:
        sizes = [len(buffer.sample(size)["x"]) for size in (65, 66, 67) for _ in range(2)]
        assert sizes == [65, 65, 66, 66, 67, 67]
        assert buffer.get_metrics()["num_env_steps_sampled"] == sum(sizes)


def test_a_failure_on_the_thread_reaches_the_caller_and_uses_up_no_draw(monkeypatch):
    def fail(*_):
        raise MemoryError(threading.current_thread().name)

    with filled(prefetch=3) as buffer:
        with monkeypatch.context() as patch:
            patch.setattr(Sampler, "draw", fail)
            with pytest.raises(MemoryError, match="prefetch"):
                buffer.sample(4)
        assert plain(buffer.sample(4)) == plain(filled().sample(4))


@pytest.mark.parametrize("end", ["close", "drop", "drop in a cycle"])
def test_no_thread_outlives_its_buffer(end):
    buffer = filled(prefetch=3)
    buffer.sample(2)
    assert len(workers()) == 1
    if end == "close":
        buffer.close()
        assert len(buffer.sample(2)["x"]) == 2
    elif end == "drop":
        del buffer
    else:
        buffer.itself = buffer
        del buffer
        gc.collect()
    for thread in workers():  # the collector may have run on the thread itself
        thread.join(10)
    assert not workers()


def test_a_loop_that_adds_after_every_sample_prepares_nothing():
    with filled(prefetch=3) as buffer:
        buffer.sample(2)
        buffer.add(rows(8, 9))
        buffer.sample(2)
        assert not workers()
        buffer.sample(2)
        assert workers()


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_restored_or_copied_buffer_goes_on_as_the_original_does(prioritized, tmp_path):
    def save(array):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, array, allow_pickle=False)
        return {"file": str(path)}

    with filled(prioritized=prioritized, prefetch=2, seed=2**64, smoothing_window=5) as original:
        exercise(original, 1, 100)
        original.sample(4), original.sample(4)
        text = json.dumps(original.state_dict(), default=save, allow_nan=False)
        restored = ReplayBuffer(3, prioritized=prioritized)
        restored.load_state_dict(
            json.loads(text, object_hook=lambda d: np.load(d["file"]) if "file" in d else d)
        )
        with copy.deepcopy(original) as twin:
            assert exercise(original, 2, 80) == exercise(restored, 2, 80) == exercise(twin, 2, 80)


def test_an_empty_buffer_refuses_to_sample_and_can_be_saved_and_resized():
    buffer = filled()
    buffer.load_state_dict(ReplayBuffer(4).state_dict())
    buffer.resize(2)
    assert (buffer.contents(), buffer.get_metrics()["env_step_utilization"]) == ({}, None)
    buffer.add(rows(0, 0))
    for call in (buffer.sample, buffer.draw):
        with pytest.raises(UsageError, match="empty"):
            call(1)


def damaged(buffer, **changes):
    buffer.load_state_dict(filled(2).state_dict() | changes)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda b: b.add(rows(0, 2) | {"obs": {"v": np.ones((2, 1))}}), r"obs/v.*\(1,\).*\(2,\)"),
        (lambda b: b.add(rows(0, 2) | {"x": np.arange(3)}), "same number of rows"),
        (lambda b: b.add(rows(0, 2) | {"x": np.ones(2)}), "'x' has dtype float64"),
        (lambda b: b.add(rows(0, 2) | {"x": np.array(["a", "b"])}), "as numbers"),
        (lambda b: b.add(rows(0, 2) | {"x": 1.0}), "no axis of rows"),
        (lambda b: b.add(rows(0, 2) | {"y": np.ones(2)}), r"unexpected \['y'\]"),
        (lambda b: b.add(rows(0, 2) | {"weight": np.ones(2)}), "Rename"),
        (lambda b: b.add(rows(0, 2) | {"done": np.ones((2, 2, 2))}), r"\[rows, steps\]"),
        (lambda b: b.add({"x": np.arange(2)}), "missing"),
        (lambda b: b.add({}), "empty"),
        (lambda b: b.add(np.ones(2)), "mapping"),
        (lambda b: b.add(rows(0, 2), [1, np.nan]), "finite"),
        (lambda b: b.update_priorities([0, 1], [5, np.nan]), r"finite.*\[1\] is nan"),
        (lambda b: b.update_priorities([0, 1], [[5, 1], [np.inf, 1]]), "is inf"),
        (lambda b: b.update_priorities([0, 1], [5, -1]), "is -1"),
        (lambda b: b.update_priorities([0, 1], [5]), "for 2 rows"),
        (lambda b: b.update_priorities([0, 8], [5, 5]), "no row with id 8"),
        (lambda b: b.update_priorities([0.5], [5]), "integers"),
        (lambda b: b.count_sampled([-1]), "no row with id -1"),
        (lambda b: b.sample(0), "batch_size=0"),
        (lambda b: b.sample(2.5), "whole"),
        (lambda b: b.resize(0), "capacity=0"),
        (lambda b: b.resize(2**55), "does not fit in memory"),
        (lambda b: b.load_state_dict({}), "not a buffer's state"),
        (lambda b: b.load_state_dict({"format": 1}), "lacks"),
        (lambda b: damaged(b, columns=[]), "damaged"),
        (lambda b: b.absorb(filled_with_other_keys().state_dict()), "keys differ"),
        (lambda b: filled().update_priorities([0], [1]), "prioritized=True"),
        (lambda b: ReplayBuffer(4, alpha=float("nan")), "alpha=nan"),
    ],
)
def test_bad_input_is_refused_by_name_with_the_contents_intact(misuse, message):
    buffer = filled(prioritized=True)
    before = plain(buffer.state_dict())
    with pytest.raises(UsageError, match=message):
        misuse(buffer)
    assert plain(buffer.state_dict()) == before
    assert plain(buffer.sample(9)) == plain(filled(prioritized=True).sample(9))


def filled_with_other_keys():
    buffer = ReplayBuffer(2)
    buffer.add({"y": np.ones(2)})
    return buffer
