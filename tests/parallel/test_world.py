import pytest

from ppo_mpi import UsageError
from ppo_mpi.parallel import world as world_module
from ppo_mpi.parallel.process import launcher_rank, launcher_size, maybe_several_ranks
from ppo_mpi.parallel.world import World
from tests.support.hosts import spread
from tests.support.runs import assert_same_on_one_rank, tiny

ELEVEN_SHARDS = "((((0+1)+(2+3))+((4+5)+(6+7)))+((8+9)+10))"


def bracketed(terms):
    return f"({'+'.join(terms)})"


def test_one_rank_merges_its_shards_by_the_tree():
    assert World().reduce_shards(list(map(str, range(11))), 11, bracketed) == ELEVEN_SHARDS


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("few_ranks", [1, 8])
@pytest.mark.parametrize("ranks_a_host", [1, 3, 8])
def test_ranks_merge_in_order_and_shards_by_the_tree(comm, ranks_a_host, few_ranks, monkeypatch):
    def refuse():
        if comm.rank > 0:
            raise UsageError(f"rank {comm.rank} refuses")

    monkeypatch.setattr(world_module, "FEW_RANKS", few_ranks)
    world = World(spread(comm, comm.rank // ranks_a_host))
    with world.sharing_memory():
        own = list(map(str, world.shards_of(11)))
        assert world.reduce_shards(own, 11, bracketed) == ELEVEN_SHARDS
        for repeats in 1, 40_000:  # the second is too long for a note in shared memory
            merged = world.reduce(str(comm.rank) * repeats, "".join)
            assert merged == "".join(str(rank) * repeats for rank in range(comm.size))
        with pytest.raises(UsageError, match="rank 1 refuses"):
            world.together(refuse)


@pytest.mark.mpi(min_size=3)
def test_a_run_on_uneven_hosts_has_the_bits_of_one_rank(comm, shared_path, monkeypatch):
    def train(out, comm):
        options = {"normalize_obs": True, "normalize_reward": True, "total_steps": 352}
        tiny(out, comm=comm, shards=11, num_envs=11, **options).fit()

    monkeypatch.setattr(world_module, "FEW_RANKS", 1)
    assert_same_on_one_rank(spread(comm, (comm.rank + 2) // 3), shared_path, train)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("failing", ["Allocate_shared", "Shared_query"])
def test_a_library_without_shared_windows_gives_the_same_bits(
    comm, shared_path, failing, monkeypatch
):
    from mpi4py import MPI

    def fail(*arguments, **keywords):
        raise MPI.Exception(MPI.ERR_INTERN)

    monkeypatch.setattr(MPI, "Win", type("Win", (MPI.Win,), {failing: fail}))
    world = World(comm)
    with world.sharing_memory():
        assert (world.shared, world.host_size) == (None, comm.size)
    options = {"shards": 8, "total_steps": 128}
    assert_same_on_one_rank(comm, shared_path, lambda out, c: tiny(out, comm=c, **options).fit())


SRUN_SHELL = "PMI_SIZE=1 PMI_RANK=0 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0"
OPEN_MPI = "OMPI_COMM_WORLD_SIZE={} OMPI_COMM_WORLD_RANK={}".format
HYDRA = "MPI_LOCALNRANKS=1 PMI_SIZE={} PMI_RANK={}".format


@pytest.mark.parametrize(
    ("variables", "several", "size", "rank"),
    [
        ("", False, None, 0),
        (f"{SRUN_SHELL} PMIX_RANK=0", False, 1, 0),
        (f"{SRUN_SHELL} {OPEN_MPI(2, 1)}", True, 2, 1),
        (f"{SRUN_SHELL} SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=2 PMIX_RANK=2", True, 3, 2),
        (f"{SRUN_SHELL} PALS_RANKID=5", True, None, 5),
        (f"PMI_SIZE=4 PMI_RANK=3 {OPEN_MPI(1, 0)}", False, 1, 0),
        (f"{OPEN_MPI(1, 0)} {HYDRA(2, 1)}", True, 2, 1),
        (f"SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=2 {HYDRA(1, 0)}", False, 1, 0),
        ("SLURM_PROCID=2", False, None, 0),
    ],
)
def test_only_the_nearest_launchers_variables_count(variables, several, size, rank, monkeypatch):
    monkeypatch.setattr("os.environ", dict(word.split("=") for word in variables.split()))
    found = launcher_size()
    assert (maybe_several_ranks(), found and found[1], launcher_rank()) == (several, size, rank)
