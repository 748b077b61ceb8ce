import threading
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ppo_mpi import UsageError, minibatch_gen, minibatch_optimize, reduce_gradients
from tests.support.jobs import python


def numbered(rows, start=0):
    return {"x": torch.arange(start, start + rows)}


def sizes(minibatches):
    return [len(minibatch["x"]) for minibatch in minibatches]


@pytest.mark.parametrize(
    ("rows", "split", "expected"),
    [
        (10, {"nminibatch": 4}, [3, 3, 2, 2]),
        (9, {"nminibatch": 4}, [3, 2, 2, 2]),
        (10, {"batch_size": 3}, [4, 3, 3]),
        (10, {"batch_size": 64}, [10]),
        (10, {"sizes": [7, 0, 3]}, [7, 0, 3]),
    ],
)
def test_an_epoch_has_as_many_minibatches_as_asked_and_each_row_once(rows, split, expected):
    minibatches = list(minibatch_gen(numbered(rows), rng=0, **split))
    assert sizes(minibatches) == expected
    order = torch.cat([minibatch["x"] for minibatch in minibatches]).tolist()
    assert order != sorted(order) == list(range(rows))


def test_nested_rows_stay_aligned_and_float64_becomes_float32():
    x = torch.arange(6)
    data = {"x": x, "in": {"double": x.double(), "array": np.arange(6.0)}, "pair": (x, None)}
    for minibatch in minibatch_gen(data | {"state_in": {}}, nminibatch=2):
        x = minibatch["x"]
        assert_close(minibatch["in"], {"double": x.float(), "array": x.float().numpy()})
        assert_close(minibatch["pair"], (x, None))
        assert minibatch["state_in"] == {}


def test_a_tensordict_of_the_tensordict_library_is_accepted():
    from tensordict import TensorDict

    data = TensorDict({"x": torch.arange(6.0), "obs": {"y": -torch.arange(6.0)}}, batch_size=[6])
    history = minibatch_optimize(
        lambda x, obs: {"x": x.mean(), "gap": (x + obs["y"]).abs().max()},
        data,
        nepoch=1,
        batch_size=4,
    )
    assert history == [pytest.approx({"x": 2.5, "gap": 0})]


def test_more_minibatches_than_rows_cuts_each_row_in_time():
    pieces = minibatch_gen({"x": torch.arange(12).reshape(2, 6)}, nminibatch=6)
    assert sorted(piece["x"].tolist() for piece in pieces) == [
        [[t, t + 1]] for t in range(0, 12, 2)
    ]


def test_forever_reshuffles_each_epoch_and_torchs_seed_repeats_it():
    def two_epochs():
        torch.manual_seed(0)
        minibatches = minibatch_gen(numbered(20), nminibatch=1, forever=True)
        return [next(minibatches)["x"].tolist() for _ in range(2)]

    first, second = two_epochs()
    assert first != second
    assert two_epochs() == [first, second]


@pytest.mark.parametrize(
    ("data", "split", "message"),
    [
        (numbered(4), {}, "exactly one"),
        (numbered(4), {"batch_size": 2, "nminibatch": 2}, "exactly one"),
        (numbered(4), {"batch_size": 0}, "at least 1"),
        (numbered(4), {"nminibatch": 2.5}, "whole number"),
        (numbered(4), {"sizes": [5, -1]}, "0 or more"),
        (numbered(0), {"nminibatch": 1}, "no rows"),
        ({"x": torch.zeros(4, 8)}, {"nminibatch": 6}, "multiple"),
        ({"obs": torch.zeros(4, 6), "action": torch.zeros(4, 2)}, {"nminibatch": 8}, "share"),
        ({"obs": torch.zeros(4, 6), "action": torch.zeros(4)}, {"nminibatch": 8}, "share"),
        (numbered(4) | {"y": torch.zeros(5)}, {"nminibatch": 1}, "same number of rows"),
    ],
)
def test_a_bad_split_is_refused_at_the_call(data, split, message):
    with pytest.raises(ValueError, match=message):
        minibatch_gen(data, **split)


def test_a_call_written_for_ppo_ewma_returns_and_prints_each_epochs_means(capsys):
    history = minibatch_optimize(
        lambda x: {"loss": x.float().mean()},
        numbered(10),
        nepoch=2,
        nminibatch=3,
        comm=None,
        verbose=True,
        epoch_fn=lambda: [{"extra": torch.tensor(1.0)}, {"extra": 2}],
    )
    assert history == [pytest.approx({"loss": 4.5, "extra": 1.5})] * 2
    assert all(type(value) is float for value in history[0].values())
    table = [line.replace("|", " ").split() for line in capsys.readouterr().out.splitlines()]
    assert table == [["epoch", "loss", "extra"], ["1", "4.5", "1.5"], ["2", "4.5", "1.5"]]


def test_resize_changes_the_tensors_from_the_next_epoch_and_none_keeps_the_size():
    seen = []
    minibatch_optimize(
        lambda x: seen.append(len(x)),
        numbered(12),
        nepoch=3,
        nminibatch=2,
        resize=lambda epoch, means: {1: 5}.get(epoch),
    )
    assert seen == [6, 6, 5, 7, 5, 7]


def test_a_size_from_resize_is_checked():
    with pytest.raises(UsageError, match="resize returned"):
        minibatch_optimize(lambda x: {}, numbered(4), nepoch=2, batch_size=2, resize=lambda *_: 0)


def test_a_train_fn_that_raises_on_one_rank_ends_the_job():
    script = (
        "import numpy, ppo_mpi; from mpi4py import MPI\n"
        "ppo_mpi.minibatch_optimize(lambda x: {'y': 1 / (MPI.COMM_WORLD.rank - 1)},"
        " {'x': numpy.zeros(4)}, nepoch=1, nminibatch=2)"
    )
    result = python("-c", script, ranks=2)
    assert result.returncode != 0
    assert "rank 1" in result.stderr
    assert result.stderr.count("ZeroDivisionError") == 1


def held(comm, counts):
    """This rank's rows, when the first ranks hold `counts` and any others hold nothing."""
    counts = [*counts, *[0] * comm.size]
    return slice(sum(counts[: comm.rank]), sum(counts[: comm.rank + 1]))


@pytest.mark.mpi(min_size=3, max_size=3)
def test_334_333_and_300_rows_by_100_take_ten_steps_on_every_rank(comm):
    steps = []
    data = {"x": torch.arange(967)[held(comm, [334, 333, 300])]}
    minibatch_optimize(
        lambda x: steps.append(comm.allreduce(x.tolist())), data, nepoch=1, batch_size=100
    )
    assert [len(step) for step in steps] == [100] * 9 + [67]
    assert sorted(row for step in steps for row in step) == list(range(967))


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("split", [{"nminibatch": 4}, {"batch_size": 2}])
def test_means_are_weighted_by_rows_and_an_empty_share_adds_nothing(comm, split):
    data = {"x": torch.tensor([0.0] * 30 + [10.0] * 10)[held(comm, [30, 10])]}
    history = minibatch_optimize(lambda x: {"loss": x.mean()}, data, nepoch=1, comm=comm, **split)
    assert history == [pytest.approx({"loss": 2.5})]


@pytest.mark.mpi(min_size=3, max_size=3)
def test_rows_that_are_cut_in_time_keep_their_weight(comm):
    rows = 1 if comm.rank else 2
    data = {"x": torch.full((rows, 4), float(comm.rank == 0))}
    history = minibatch_optimize(lambda x: {"x": x.mean()}, data, nepoch=1, nminibatch=4)
    assert history == [pytest.approx({"x": 2 / (comm.size + 1)})]


@pytest.mark.mpi(min_size=3, max_size=3)
def test_resize_runs_on_rank_0_alone_and_every_rank_follows(comm):
    steps, asked = [], []
    minibatch_optimize(
        lambda x: steps.append(comm.allreduce(len(x))),
        {"x": torch.zeros(24)[held(comm, [10, 14])]},
        nepoch=2,
        batch_size=8,
        resize=lambda epoch, means: asked.append(epoch) or 12,
    )
    assert steps == [8, 8, 8, 12, 12]
    assert asked == ([] if comm.rank else [1, 2])


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
@pytest.mark.parametrize("counts", [[10], [5, 5], [4, 3, 3], [0, 10]], ids=str)
def test_uneven_ranks_give_the_gradient_of_the_whole_batch(comm, counts, dtype, error):
    torch.manual_seed(0)
    x = torch.randn(10, 3, dtype=dtype)
    weight = torch.randn(4, 3, dtype=dtype).T.requires_grad_()
    unused = torch.zeros(2, dtype=dtype, requires_grad=True)
    (expected,) = torch.autograd.grad((x @ weight).tanh().mean(), weight)
    mine = x[held(comm, counts)]
    # An empty share's mean is NaN, and so is the gradient of this product.
    ((mine @ weight).tanh().mean() * (1 if len(mine) else weight.sum() * torch.nan)).backward()
    reduce_gradients([weight, unused], len(mine), comm)
    assert_close(weight.grad, expected, atol=error, rtol=0)
    assert unused.grad is None


@pytest.mark.mpi(min_size=3, max_size=3)
def test_a_gradient_that_only_one_rank_has_reaches_all(comm):
    weight = torch.zeros(2, requires_grad=True)
    weight.grad = torch.ones(2) if comm.rank == 1 else None
    reduce_gradients(weight, 5)
    assert_close(weight.grad, torch.full((2,), 1 / comm.size))


@pytest.mark.mpi(min_size=3, max_size=3)
def test_every_rank_refuses_unlike_models_or_a_negative_count(comm):
    with pytest.raises(UsageError, match="same model"):
        reduce_gradients([torch.zeros(1 + comm.rank, requires_grad=True)], 1)
    with pytest.raises(UsageError, match="number of samples"):
        reduce_gradients([torch.zeros(1, requires_grad=True)], comm.rank - 1)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_dropping_a_generator_ends_its_thread_and_frees_the_data(prefetch):
    data, threads = np.zeros((64, 4096), np.float32), threading.active_count()
    alive = weakref.ref(data)
    next(minibatch_gen({"x": data}, nminibatch=4, forever=True, prefetch=prefetch))
    del data
    assert (alive(), threading.active_count()) == (None, threads)
