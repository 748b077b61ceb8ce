import resource
from pathlib import Path

import psutil
import pytest
from gymnasium import spaces

from ppo_mpi import Trainer, UsageError
from ppo_mpi.base import ram
from ppo_mpi.tasks import actor_critics
from tests.support.core_envs import Counting
from tests.support.games import Nim, Secret
from tests.support.runs import tiny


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
        Trainer(out="run", preset="textbook", quiet=True, **{"shards": 1} | options).fit()


class Crowd(Secret):
    possible_agents = ("blind", "knower", *(f"extra_{n}" for n in range(98)))

    def reset(self, seed=None, options=None):
        obs, infos = super().reset()
        return dict.fromkeys(self.agents, obs["knower"]) | obs, infos


def with_spaces(**given):
    def make():
        vars(env := Counting()).update(given)
        return env

    return make


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env": Nim, "self_play": 0.5, "pool_size": 1024}, "pool_size=1024.*Lower pool_size"),
        ({"env": Crowd, "policies": "separate"}, "100 networks.*with .?policies"),
        (
            {"env": with_spaces(action_space=spaces.Discrete(10**6)), "hidden": (4,)},
            "action space smaller: it takes 1,000,000",
        ),
        (
            {"env": with_spaces(observation_space=spaces.Discrete(10**6)), "hidden": (4,)},
            "observation space smaller: it takes 1,000,000",
        ),
    ],
)
def test_what_would_exhaust_a_ulimit_is_refused_at_the_start(options, words):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, before[1]))
    try:
        with pytest.raises(UsageError, match=words):
            tiny("run", **{"hidden": (256, 256)} | options).fit()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert not Path("run").exists()


def test_a_resume_needs_room_only_for_the_past_policies_that_it_will_have(monkeypatch):
    tiny("run", env=Nim, self_play=0.5, pool_size=1024).fit(lambda trainer, *_: trainer.stop())
    monkeypatch.setattr(actor_critics, "available_bytes", lambda processes: 2**24)
    with pytest.raises(UsageError, match="pool_size=1024"):
        tiny("new", env=Nim, self_play=0.5, pool_size=1024).fit()
    assert Trainer(resume="run").fit()["status"] == "finished"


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
