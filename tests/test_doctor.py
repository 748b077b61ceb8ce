import configparser
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from ppo_mpi.nets.devices import gpu_drivers
from ppo_mpi.parallel.survey import Reduction, hosts_and_blocks
from ppo_mpi.parallel.world import World
from ppo_mpi.tools import checkup
from ppo_mpi.tools.checkup import EXTRAS, machine_findings, this_machine
from tests.support.hosts import spread
from tests.support.jobs import ROOT, command, mpirun


def flat(result):
    return " ".join(result.stdout.split())


def on_path(launcher, name="mpirun"):
    """A PATH whose mpirun is this shell script."""
    script = Path("bin", name).absolute()
    script.parent.mkdir()
    script.write_text(f"#!/bin/sh\n{launcher}\n")
    script.chmod(0o755)
    return f"{script.parent}{os.pathsep}{os.environ['PATH']}"


def found(topic, *ranks):
    return [finding for finding in machine_findings(ranks) if finding.topic == topic]


@pytest.fixture(scope="module")
def machine():
    plain = {"cores": frozenset({0, 1}), "quota": None, "gpus": (), "cuda": None, "drivers": ()}
    return replace(this_machine(), host="a", cpu="Zed 9", **plain)


def test_alone_it_tries_a_job_of_two_ranks():
    report = flat(command("doctor", env={"PATH": on_path(f'exec "{mpirun()}" "$@"')}))
    assert "bin/mpirun starts a job of 2 ranks" in report
    assert "9,000 floats over 2 ranks" in report
    for topic in "library", "host", "threads", "versions", "extras":
        assert f"ok {topic} " in report


def test_under_mpirun_it_reports_once_for_all_ranks():
    report = flat(command("doctor", ranks=3))
    for fact in "3 ranks found each other", "floats over 3 ranks", ": 3 ranks,", "Problems: 0":
        assert report.count(fact) == 1


@pytest.mark.parametrize("launcher", [{}, {"PMI_SIZE": "2", "PMI_RANK": "0"}], ids=str)
def test_without_an_mpi_library_it_still_reports(launcher):
    report = flat(
        command("doctor", env={"MPI4PY_LIBMPI": "/absent/libmpi.so"} | launcher, status=1)
    )
    assert "problem library mpi4py finds no MPI library" in report
    assert "MPI4PY_LIBMPI is /absent/libmpi.so" in report
    assert "ok versions" in report


def test_under_another_librarys_launcher_it_names_the_mismatch():
    result = command("doctor", env={"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}, status=1)
    assert "started 4 processes (SLURM_STEP_NUM_TASKS), but each finds a world of 1" in flat(result)
    assert "MPI4PY_LIBMPI" in result.stdout


@pytest.mark.parametrize(
    ("launcher", "cause"),
    [
        ('shift 2; "$@" & "$@"; wait', "each find a world of 1"),
        ("echo no slots left >&2; exit 3", "status 3: no slots left"),
    ],
)
def test_a_launcher_that_makes_no_job_is_a_problem(launcher, cause, monkeypatch):
    monkeypatch.setenv("PATH", on_path(launcher))
    (finding,) = checkup.trial_findings()
    assert finding.verdict == "problem"
    assert cause in finding.text


def test_a_launcher_that_hangs_is_given_up_on(monkeypatch):
    monkeypatch.setenv("PATH", on_path("exec sleep 30"))
    monkeypatch.setattr(checkup, "_TRIAL_SECONDS", 0.1)
    assert "did not finish" in checkup.trial_findings()[0].text


def test_no_launcher_is_a_problem_with_a_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    (finding,) = checkup.trial_findings()
    assert (finding.verdict, "scripts/setup mpich" in finding.remedy) == ("problem", True)


def test_a_wrong_sum_is_a_problem_and_a_slow_one_a_warning():
    reductions = (4, True, 2e-5, 1.0), (4, True, 0.01, 0.01), (4, False, 2e-5, 2e-5)
    verdicts = [checkup.reduction_finding(Reduction(*figures)).verdict for figures in reductions]
    assert verdicts == ["ok", "warning", "problem"]


def test_ranks_are_counted_against_the_cores_that_they_may_use(machine):
    bound = [replace(machine, cores=frozenset({core})) for core in (0, 1)]
    other = replace(machine, host="b", quota=1.0)
    assert [(f.verdict, f.text) for f in found("host", *bound, other, other)] == [
        ("ok", "a: 2 ranks, 2 cores (Zed 9)"),
        ("warning", "b: 2 ranks, 1 core by its CPU limit, of 2 (Zed 9)"),
    ]
    assert "--bind-to none" in found("host", bound[0], bound[0])[0].remedy


def test_hosts_that_differ_are_named(machine):
    other = replace(machine, host="b", versions=machine.versions | {"numpy": "1.0"}, extras=())
    (versions,), (extras,) = found("versions", machine, other), found("extras", machine, other)
    assert (versions.verdict, versions.text.endswith("on a, 1.0 on b")) == ("problem", True)
    assert (extras.verdict, "export" in extras.remedy) == ("warning", True)


def test_a_gpu_that_torch_cannot_use_is_a_warning(machine):
    idle = replace(machine, drivers=("580.65", "580.65"))
    assert "CUDA build" in found("gpus", idle)[0].remedy
    assert found("gpus", replace(idle, gpus=("G1", "G1")))[0][1:3] == ("a: 2 × G1", "ok")


@pytest.mark.parametrize(
    ("driver", "cause", "remedy"),
    [
        ("535.104.05", "driver 535.104.05 is too old for that: it needs 580", "TORCH=cu126"),
        ("470.82", "driver 470.82 is too old", "updated, to 525"),
        ("580.65", "finds no GPU", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_an_old_driver_is_named_as_the_cause(machine, driver, cause, remedy, monkeypatch):
    monkeypatch.setenv("PATH", on_path(f"echo {driver}", "nvidia-smi"))
    (finding,) = found("gpus", replace(machine, cuda="13.0", drivers=gpu_drivers()))
    assert (cause in finding.text, remedy in finding.remedy) == (True, True)


@pytest.mark.mpi(min_size=3, max_size=3)
def test_ranks_that_take_turns_between_hosts_are_a_warning(comm):
    in_blocks, in_turns = (World(spread(comm, host)) for host in (comm.rank > 0, comm.rank % 2))
    assert checkup.placement_finding(*hosts_and_blocks(in_blocks)).verdict == "ok"
    finding = checkup.placement_finding(*hosts_and_blocks(in_turns))
    assert finding.text == f"{comm.size} ranks send gradients as messages, where 2 would do"


def test_it_knows_every_extra_that_adds_a_feature():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert set(setup["options.extras_require"]) - {"mpich", "bench", "studies", "dev"} == set(
        EXTRAS
    )
