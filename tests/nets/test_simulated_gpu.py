import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from ppo_mpi.parallel.device_sums import DeviceSum, StagedSum
from ppo_mpi.parallel.sums import shard_sum
from ppo_mpi.parallel.world import World
from tests.support.gpu import simulated_gpu
from tests.support.networks import WithLstm
from tests.support.puzzles import Recall, Spot
from tests.support.runs import rows, tiny
from tests.support.seams import Novelty, Wager

pytestmark = pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")


def test_the_simulation_refuses_and_counts_what_a_gpu_would():
    with simulated_gpu() as gpu:
        inside = torch.ones(3).to("cuda") * 2
        with pytest.raises(AssertionError, match="mixes devices"):
            inside + torch.ones(3)
        with pytest.raises(AssertionError, match="training mode"):
            torch.nn.LSTM(3, 1).to("cuda").eval()(inside[None])
        assert (inside.device.type, inside.sum().item(), inside.cpu().is_cpu) == ("cuda", 6, True)
    assert (gpu.uploads[0], gpu.waits) == (12, [4, 12])


@pytest.mark.parametrize(
    "options",
    [
        {"env": "Pendulum-v1", "algo": "ppo-ewma", "normalize_obs": True},
        {"env": Recall, "recurrent": "lstm"},
        {
            "env": Spot,
            "env_kwargs": {"side": 8},
            "algo": "ppg",
            "phase_iterations": 1,
            "aux_epochs": 1,
        },
        {"model": WithLstm},
    ],
    ids=["ewma", "memory", "images-ppg", "own-lstm"],
)
def test_an_iteration_on_it_is_the_cpus(options):
    options |= {"backend": "torch", "shards": 2, "total_steps": 64, "rollout_steps": 8, "epochs": 1}
    tiny("cpu", **options).fit()
    with simulated_gpu():
        tiny("gpu", device="cuda", **options).fit()
    assert rows("gpu", "epochs") == [pytest.approx(r, abs=1e-4) for r in rows("cpu", "epochs")]


def transfers(out="run", **options):
    """(uploads, waits) before each gradient step's end, since the one before."""
    found = []

    def note(trainer, epoch, step):
        found.append((gpu.uploads, gpu.waits))
        gpu.forget()

    with simulated_gpu() as gpu:
        tiny(out, device="cuda", vector="sync", total_steps=256, **options).fit(note)
    return found


def test_a_gradient_step_moves_only_a_few_figures_and_an_epoch_its_indices_once():
    steps = transfers(shards=4)
    # The second iteration's second epoch, of four steps with no noise measurement.
    assert [uploads for uploads, _ in steps[12:]] == [[32 * 8] * 4, [], [], []]
    # Each step's figures come when the epoch ends: five loss sums of each shard, and four more.
    assert [waits for _, waits in steps[12:]] == [[], [], [], [4 * (4 * 5 + 4) * 4]]


def test_a_step_that_is_not_finite_is_skipped_with_no_wait_as_on_the_cpu():
    def poison(batch, outputs):
        calls.append(1)
        return {"poison": (0 * outputs["value"]).sqrt() if len(calls) == 3 else 0 * batch["target"]}

    options = {"extra_loss": poison, "weight_decay": 0.5, "lr": 0.01, "shards": 1, "epochs": 1}
    options |= {"backend": "torch", "total_steps": 128, "batch_size": 64, "algo": "ppo-ewma"}
    calls = []
    tiny("cpu", **options).fit()
    calls = []
    with simulated_gpu():
        tiny("gpu", device="cuda", **options).fit()
    assert [rows(run, "metrics")[0]["skipped_steps"] for run in ("cpu", "gpu")] == [1, 1]
    cpu, gpu = (load_file(f"{run}/policy.safetensors") for run in ("cpu", "gpu"))
    assert gpu == {name: pytest.approx(tensor, abs=1e-6) for name, tensor in cpu.items()}


def test_every_parameter_starts_on_16_bytes_and_the_checkpoint_fits_a_cpu():
    options = {"backend": "torch", "shards": 2, "hidden": (5,), "lr": 0.01}
    with simulated_gpu():
        trainer = tiny("parts", device="cuda", total_steps=128, **options)
        trainer.fit()
        assert {p.data_ptr() % 16 for p in trainer.model.parameters()} == {0}
    tiny("parts", resume="parts", device="cpu", total_steps=256, **options).fit()
    tiny("whole", total_steps=256, **options).fit()
    assert rows("parts", "epochs") == [pytest.approx(r, abs=1e-4) for r in rows("whole", "epochs")]


def test_a_hooks_module_is_on_the_device_of_its_inputs():
    def options():
        novelty = Novelty()
        return {"env": Wager, "extra_reward": novelty, "extra_loss": novelty.loss, "lr": 0.01}

    sizes = {"backend": "torch", "shards": 2, "total_steps": 256, "epochs": 1}
    tiny("cpu", **options() | sizes).fit()
    again = options()
    with simulated_gpu():
        tiny("gpu", device="cuda", **again | sizes).fit()
    cpu, gpu = ([row["novelty"] for row in rows(run, "metrics")] for run in ("cpu", "gpu"))
    assert gpu == pytest.approx(cpu, rel=1e-4)


def test_acting_waits_once_a_step_for_all_shards():
    short, long = (transfers(shards=4, rollout_steps=n, out=str(n))[0] for n in (8, 16))
    # Eight more steps, each of which sends observations and noise.
    assert [len(b) - len(a) for a, b in zip(short, long, strict=True)] == [16, 8]


@pytest.mark.mpi(min_size=3, max_size=3)
def test_a_rank_sends_the_sums_of_its_shards_to_the_host_and_gets_the_total_back(comm):
    world, everything = World(comm), np.random.default_rng(0).lognormal(0, 4, (16, 50))
    alone = shard_sum(World(comm.Split(comm.rank)), 16, 50)
    alone.rows()[:] = everything
    with simulated_gpu() as gpu:
        summed = StagedSum(world, 16, 50, "cuda")
        summed.rows().copy_(torch.from_numpy(everything[world.shards_of(16)]))
        gpu.forget()
        total = summed.total()
        # Three ranks have the shards 0–4, 5–9 and 10–15, each of which is two or three branches.
        branches = [2, 3, 2][comm.rank] if comm.size == 3 else 1
        assert (gpu.waits, gpu.uploads) == ([200] * branches, [200])
        np.testing.assert_array_equal(total.cpu().numpy(), alone.total())


def test_the_wait_for_other_gpus_counts_as_waiting(monkeypatch):
    world, waiting = World(), []
    world.size = 2
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda total: waiting.append("sum"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: waiting.append(world.pulse.waiting))
    with simulated_gpu():
        DeviceSum(world, 2, 50, "cuda").total()
    assert waiting == [False, "sum", True]
