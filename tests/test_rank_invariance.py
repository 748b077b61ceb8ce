import pytest

from tests.support.runs import assert_same_on_one_rank, rows, tiny


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("fused", marks=pytest.mark.mpi(min_size=2)),
        pytest.param("torch", marks=pytest.mark.mpi(min_size=3, max_size=3)),
    ],
)
def test_eight_shards_give_the_same_bits_on_any_rank_count(comm, shared_path, backend):
    def resize(trainer, epoch, total_step):
        if epoch == 3:
            trainer.set_params(batch_size=50)

    def train(out, comm):
        options = {"normalize_obs": True, "normalize_reward": True, "num_envs": 11}
        tiny(out, comm=comm, shards=8, backend=backend, **options).fit(resize)

    assert_same_on_one_rank(comm, shared_path, train)
    assert [row["batch_size"] for row in rows(shared_path / "all", "epochs")][2:4] == [32, 50]
