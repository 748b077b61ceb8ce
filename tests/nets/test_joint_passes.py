import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_mpi.nets.torch_backend import TorchBackend, passes
from tests.support.networks import Noisy
from tests.support.puzzles import Recall
from tests.support.runs import assert_same_on_one_rank, tiny


def seats(shards, all_shards, num_envs, most_rows):
    """Each environment's pass size and place."""
    envs = [env for env in range(num_envs) if env % all_shards in shards]
    found = {}
    for fill, rows, places in passes(len(envs), shards, all_shards, most_rows):
        assert fill[places].tolist() == rows.tolist()
        found |= {envs[row]: (len(fill), place) for row, place in zip(rows, places, strict=True)}
    assert sorted(found) == envs
    return found


@given(st.integers(1, 20), st.integers(0, 70), st.integers(0, 32), st.data())
def test_an_environment_has_the_same_place_whatever_shards_are_beside_it(shards, more, most, data):
    first = data.draw(st.integers(0, shards - 1))
    own = range(first, data.draw(st.integers(first + 1, shards)))
    everywhere = seats(range(shards), shards, shards + more, most)
    assert seats(own, shards, shards + more, most).items() <= everywhere.items()


@pytest.mark.parametrize(("options", "sizes"), [({}, [8]), ({"model": Noisy}, [2] * 4)], ids=str)
def test_four_shards_share_a_pass_unless_the_network_is_the_users(options, sizes, monkeypatch):
    def act(self, obs, noise, *rest):
        seen.extend([] if noise is None else [len(noise)])
        return real(self, obs, noise, *rest)

    seen, real = [], TorchBackend.act
    monkeypatch.setattr(TorchBackend, "act", act)
    tiny("run", backend="torch", vector="sync", shards=4, total_steps=128, **options).fit()
    assert seen == sizes * 16


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize(
    "options",
    [{"env": Recall, "recurrent": "lstm"}, {"env": "Pendulum-v1", "hidden": (50, 37)}],
    ids=["memory", "odd widths"],
)
def test_shared_passes_give_the_same_bits_on_any_rank_count(comm, shared_path, options):
    def train(out, comm):
        sizes = {"shards": 9, "num_envs": 40, "rollout_steps": 4, "batch_size": 160, "epochs": 1}
        sizes |= {"total_steps": 320, "backend": "torch", "vector": "sync"}
        tiny(out, comm=comm, **sizes, **options).fit()

    assert_same_on_one_rank(comm, shared_path, train)
