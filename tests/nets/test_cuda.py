import pytest
import torch

from ppo_mpi import Trainer, UsageError, load_policy
from ppo_mpi.nets import devices
from tests.support.jobs import command
from tests.support.networks import WithLstm
from tests.support.puzzles import Recall, Spot, score
from tests.support.runs import rows, tiny, tiny_flags
from tests.support.simulators import Points
from tests.support.text import saved, text_trainer


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA GPU")


def test_cuda_without_a_gpu_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match=r"device=cuda, but torch.*device='cpu'"):
        tiny("run", device="cuda").fit()


def test_an_old_driver_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices, "gpu_drivers", lambda: ("550.54",))
    with pytest.raises(UsageError, match=r"driver 550.54 is too old.*580.*TORCH=cu126"):
        tiny("run", device="cuda").fit()


def assert_close_runs(first, second):
    for ours, theirs in zip(rows(first, "epochs"), rows(second, "epochs"), strict=True):
        assert ours == pytest.approx(theirs, rel=0.02, abs=1e-3)


@needs_gpus(1)
@pytest.mark.parametrize(
    "options", [{}, {"env": Recall, "recurrent": "lstm"}, {"env": Spot}, {"model": WithLstm}]
)
def test_an_iteration_on_a_gpu_is_the_cpus_to_rounding(options):
    for device in "cpu", "cuda":
        tiny(device, device=device, backend="torch", shards=2, total_steps=128, **options).fit()
    assert_close_runs("cpu", "cuda")


@needs_gpus(1)
def test_a_gpu_learns_the_pixel_task_in_bfloat16_and_a_cpu_resumes_it():
    sizes = {"num_envs": 32, "rollout_steps": 8, "batch_size": 64, "total_steps": 5120}
    tiny("run", env=Spot, env_kwargs={"side": 12}, device="cuda", precision="bf16", **sizes).fit()
    assert score(load_policy("run"), Spot(12)) > 0.95
    assert Trainer(resume="run", device="cpu", total_steps=5376).fit()["env_steps"] == 5376


@needs_gpus(1)
def test_two_ranks_on_one_gpu_give_the_run_of_one_to_rounding():
    tiny("one", device="cuda", shards=3, total_steps=128).fit()
    command("train", *tiny_flags(device="cuda", shards=3, out="two", total_steps=128), ranks=2)
    assert_close_runs("one", "two")


@needs_gpus(1)
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_an_iteration_of_text_on_a_gpu_is_the_cpus_to_rounding(lora_rank):
    for device in "cpu", "cuda":
        text_trainer(saved("lm"), device, device=device, lora_rank=lora_rank, total_steps=12).fit()
    assert_close_runs("cpu", "cuda")


@needs_gpus(2)
def test_nccl_and_the_host_reduce_to_the_same_run_to_rounding():
    for reduce in "ordered", "native":
        flags = tiny_flags(device="cuda", reduce=reduce, out=reduce, total_steps=128)
        command("train", *flags, ranks=2)
    assert_close_runs("ordered", "native")


@needs_gpus(1)
def test_the_recipe_learns_in_a_simulator_on_the_gpu():
    on_gpu = {"device": "cuda", "env_kwargs": {"device": "cuda"}}
    assert Trainer(Points, total_steps=40_000, **on_gpu).fit()["episode_return"] > 12
