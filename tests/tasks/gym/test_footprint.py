import resource
from pathlib import Path

import psutil
import pytest

from ppo_mpi import Trainer, UsageError
from ppo_mpi.base import ram
from ppo_mpi.tasks import actor_critics


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"recurrent": "lstm", "memory_size": 16384}, "memory_size=16384 needs.*memory_size.$"),
        ({"staleness": 1024, "hidden": (4096, 4096)}, "staleness=1024.*staleness"),
        ({"shards": 65536, "hidden": (1024, 1024)}, "shards=65536.*shards"),
        ({"hidden": (16384, 16384)}, r"hidden=\[16384, 16384\] needs.*hidden.$"),
        ({"replay_iterations": 1024, "rollout_steps": 4096}, "replay_iterations=1024"),
        (
            {"recurrent": "gru", "chunk_steps": 65536, "num_envs": 1024, "batch_size": 65536},
            "chunk_steps=65536",
        ),
    ],
)
def test_what_cannot_fit_is_refused_naming_the_option_to_blame(options, words, monkeypatch):
    monkeypatch.setattr(actor_critics, "available_bytes", lambda processes: 4 * 2**30)
    with pytest.raises(UsageError, match=words):
        Trainer(out="run", preset="none", quiet=True, **{"shards": 1} | options).fit()


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_ulimit_caps_the_available_memory(kind):
    before, used = resource.getrlimit(kind), psutil.Process().memory_info()
    taken = used.vms if kind == resource.RLIMIT_AS else used.data
    resource.setrlimit(kind, (taken + 2**28, before[1]))
    try:
        available = ram.available_bytes()
    finally:
        resource.setrlimit(kind, before)
    assert available == pytest.approx(2**28, rel=0.1)


@pytest.mark.parametrize("file", ["job/memory.max", "memory/memory.limit_in_bytes"])
def test_the_limit_of_an_enclosing_cgroup_caps_the_available_memory(file, monkeypatch):
    for name, text in {"own": "0::/job/step", "job/step/memory.max": "max", file: "4096"}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(ram, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(ram, "_CGROUPS", Path())
    assert ram.available_bytes() == 4096
