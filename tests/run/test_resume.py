import json
from pathlib import Path

import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError
from ppo_mpi.run.checkpoints import read_latest
from tests.support.endings import fail, files, kill
from tests.support.faulty import Drift
from tests.support.runs import TINY, assert_same_run, rows, summary, tiny, wait_for_all

STATEFUL = {
    "algo": "ppo-ewma",
    "lr_schedule": "linear",
    "normalize_obs": True,
    "normalize_reward": True,
    "advantage_decay": 0.5,
}


def stop_at(epoch):
    return lambda trainer, now, step: now == epoch and trainer.stop()


def set_at(epoch, **values):
    return lambda trainer, now, step: now == epoch and trainer.set_params(**values)


def column(run, name):
    return [row[name] for row in rows(run, "epochs")]


def latest(run):
    return read_latest(Path(run))[1]


@pytest.mark.mpi(min_size=8)
@pytest.mark.parametrize("env", ["CartPole-v1", "HalfCheetah-v5", "tests.support.faulty:Drift"])
def test_a_run_moved_from_8_ranks_to_3_to_1_ends_with_the_same_bits(comm, shared_path, env):
    options = STATEFUL | {"env": env, "num_envs": 10, "total_steps": 960}
    options["batch_schedule"] = "0:32,200:48,700:80"
    run = shared_path / "moved"
    tiny(run, comm=comm, **options).fit(stop_at(3))
    for ranks, callback in (3, stop_at(7)), (1, None):
        group = comm.Split(comm.rank >= ranks)
        if comm.rank < ranks:
            Trainer(resume=run, comm=group).fit(callback)
        if comm.rank == 0 and ranks == 1:
            tiny(shared_path / "straight", comm=group, shards=8, **options).fit()
        assert wait_for_all(comm)
        group.Free()
    assert [(r["iteration"], r["ranks"]) for r in summary(run)["resumes"]] == [(2, 3), (4, 1)]
    assert column(run, "batch_size") == [32] * 2 + [48] * 6 + [80] * 4
    assert_same_run(run, shared_path / "straight")


@pytest.mark.mpi(min_size=3, max_size=3)
def test_a_run_from_one_rank_goes_on_exactly_on_more_and_is_never_re_sharded(comm, shared_path):
    from mpi4py import MPI

    if comm.rank == 0:
        tiny(shared_path / "whole", comm=MPI.COMM_SELF).fit()
        tiny(shared_path / "moved", comm=MPI.COMM_SELF).fit(stop_at(3))
        tiny(shared_path / "two", comm=MPI.COMM_SELF, shards=2).fit(stop_at(3))
    assert wait_for_all(comm)
    Trainer(resume=shared_path / "moved", comm=comm).fit()
    assert_same_run(shared_path / "whole", shared_path / "moved")
    with pytest.raises(UsageError, match=r"2 shard.*too few for 3 ranks.*shards=3"):
        Trainer(resume=shared_path / "two", comm=comm)
    assert Trainer(resume=shared_path / "two", comm=comm, shards=3).fit()["shards"] == 3


@pytest.mark.mpi(min_size=3, max_size=3)
def test_only_rank_0_needs_the_run_folder(comm, shared_path):
    run = shared_path if comm.rank == 0 else "/dev/null/nowhere"
    tiny(run, comm=comm).fit(stop_at(3))
    assert Trainer(resume=run, comm=comm).fit()["env_steps"] == 512


@pytest.mark.parametrize(
    "options",
    [
        {"shards": 3},
        {"vector": "native"},
        {"env": "Pendulum-v1", "shards": 2, "recompute_advantages": True, "staleness": 1},
        {"backend": "torch", "shards": 2},
        {"recurrent": "gru", "memory_size": 4, "chunk_steps": 4, "shards": 2},
    ],
    ids=str,
)
def test_step_size_moments_normalisers_and_counters_go_on_as_if_never_stopped(options):
    tiny("straight", **STATEFUL, **options).fit()
    assert tiny("run", **STATEFUL, **options).fit(stop_at(3))["env_steps"] == 256
    Trainer(resume="run").fit()
    assert_same_run("run", "straight")
    assert column("run", "lr")[::2] == pytest.approx([3e-4, 2.25e-4, 1.5e-4, 0.75e-4])
    assert len(latest("run")["vectors"]) >= 4  # weights, two moments, and the proximal policy
    np.testing.assert_equal(latest("run")["vectors"], latest("straight")["vectors"])


@pytest.mark.parametrize("every", [None, 256])
def test_logs_go_on_with_no_duplicate_or_torn_row(every):
    tiny("straight").fit()
    kill(tiny("run", checkpoint_every=every), 8)
    for name in "epochs", "metrics", "changes":
        with open(f"run/{name}.jsonl", "a") as log:
            log.write('{"iteration": 1, "ep')
    Trainer(resume="run").fit()
    assert summary("run")["resumes"][0]["iteration"] == (2 if every else 0)
    assert_same_run("run", "straight")
    assert rows("run", "changes") == []


@pytest.mark.parametrize("vector", ["sync", "native"])
@pytest.mark.parametrize("epoch", [1, 4, 5, 6])
@pytest.mark.parametrize(
    "values", [{"batch_size": 50}, {"num_envs": 5, "rollout_steps": 20}], ids=str
)
def test_a_live_change_holds_from_the_same_epoch_after_a_crash(values, epoch, vector):
    crash = kill if vector == "sync" or epoch == 4 else fail
    change, options = set_at(epoch, **values), {"checkpoint_every": 256, "vector": vector}
    options["shards"] = 2
    tiny("straight", **options).fit(change)
    crash(tiny("run", **options), 7, change)
    Trainer(resume="run").fit()
    assert_same_run("run", "straight")
    assert rows("run", "changes") == rows("straight", "changes") != []


def test_repeated_changes_are_recorded_once_after_a_crash():
    tiny("first").fit(set_at(5, batch_size=50))
    kill(tiny("run", replay_changes="first", checkpoint_every=256), 7)
    Trainer(resume="run").fit()
    assert_same_run("run", "first")
    assert len(rows("run", "changes")) == 1


def test_a_new_step_size_is_used_and_logged():
    tiny("run").fit(stop_at(4))
    Trainer(resume="run", lr=1e-4).fit()
    assert column("run", "lr") == [3e-4] * 4 + [1e-4] * 4
    assert [(r["source"], r["values"]) for r in rows("run", "changes")] == [
        ("resume", {"lr": 1e-4})
    ]


@pytest.mark.parametrize("option", [{"hidden": 32}, {"seed": 1}, {"env": "Acrobot-v1"}], ids=str)
def test_an_unsafe_override_is_refused_by_name_and_touches_nothing(option):
    tiny("run").fit(stop_at(4))
    before = files("run")
    with pytest.raises(UsageError, match=f"{next(iter(option))} cannot change on resume"):
        Trainer(resume="run", **option).fit()
    assert files("run") == before


@pytest.mark.parametrize("ending", ["stop", "crash"])
def test_one_command_line_starts_a_run_and_restarts_it_at_its_live_size(ending, capsys):
    line = TINY | {"resume": "run", "rollout_steps": 128, "batch_size": 256, "quiet": False}
    line |= {"env": "CartPole-v1", "total_steps": 3072}
    resize = set_at(1, batch_size=1024)
    if ending == "crash":
        kill(Trainer(**line), 3, resize)
    else:
        Trainer(**line).fit(lambda *arguments: resize(*arguments) or stop_at(2)(*arguments))
    assert "no run in run yet, so a new one starts" in capsys.readouterr().out
    Trainer(**line).fit()
    assert column("run", "batch_size") == [256] + [1024] * 5


def test_a_flag_overrides_only_when_it_differs_from_the_value_last_given():
    tiny("run", lr=1e-3).fit(stop_at(2))
    Trainer(resume="run", lr=2e-3).fit(lambda t, *_: (t.set_params(lr=3e-3), t.stop()))
    Trainer(resume="run", lr=2e-3).fit(stop_at(6))
    Trainer(resume="run", lr=1e-3).fit()
    assert column("run", "lr") == [1e-3, 1e-3, 2e-3, 3e-3, 3e-3, 3e-3, 1e-3, 1e-3]


def test_an_override_keeps_its_moment_when_an_older_checkpoint_is_used():
    tiny("run", checkpoint_every=128).fit(stop_at(4))
    kill(Trainer(resume="run", lr=1e-4), 5)
    for path in sorted(Path("run/checkpoints").iterdir())[1:]:
        (path / "state.json").write_text("")
    Trainer(resume="run", lr=1e-4).fit()
    assert summary("run")["resumes"][-1]["iteration"] == 1
    assert column("run", "lr") == [3e-4] * 4 + [1e-4] * 4


def test_giving_the_live_value_again_keeps_its_record():
    tiny("run").fit(lambda t, epoch, _: epoch == 2 and (t.set_params(batch_size=64), t.stop()))
    Trainer(resume="run", batch_size=64).fit()
    assert [row["values"] for row in rows("run", "changes")] == [{"batch_size": 64}]


@pytest.mark.parametrize("options", [{}, {"quiet": True}, {"total_steps": 2e6}], ids=str)
def test_a_mistyped_folder_does_not_start_a_default_run(options):
    with pytest.raises(UsageError, match="no run in typo"):
        Trainer(resume="typo", **options)
    assert not Path("typo").exists()


def test_a_finished_run_stays_as_it_is_until_its_limit_rises():
    tiny("straight", total_steps=768).fit()
    tiny("run").fit()
    saved = files("run/checkpoints")
    assert Trainer(resume="run").fit()["status"] == "finished"
    assert files("run/checkpoints") == saved
    Trainer(resume="run", total_steps=768).fit()
    assert_same_run("run", "straight")


@pytest.mark.parametrize(("limit", "iteration"), [(3, 0), (12, 1), (16, 2), (18, 2), (23, 2)])
def test_a_run_that_ends_inside_an_iteration_resumes_from_its_start(limit, iteration):
    tiny("straight", **STATEFUL).fit()
    assert tiny("run", max_grad_steps=limit, **STATEFUL).fit()["grad_steps"] == limit
    Trainer(resume="run", max_grad_steps=None).fit()
    assert summary("run")["resumes"][0]["iteration"] == iteration
    assert_same_run("run", "straight")


def test_new_shards_keep_weights_and_counters_and_say_that_streams_change(capsys):
    tiny("run", shards=2, **STATEFUL).fit(stop_at(4))
    before = latest("run")
    trainer = Trainer(resume="run", shards=4)
    trainer.stop()
    trainer.fit()
    assert "from 2 to 4 shards: the random streams change" in capsys.readouterr().err
    after = latest("run")
    np.testing.assert_equal(after["vectors"], before["vectors"])
    np.testing.assert_equal(after["run"]["observations"], before["run"]["observations"])
    assert (len(after["shards"]), after["run"]["grad_steps"]) == (4, 16)
    Trainer(resume="run", out="copy").fit()
    Trainer(resume="run").fit(stop_at(5))
    Trainer(resume="run", shards=4).fit()
    assert capsys.readouterr().err == ""
    assert_same_run("run", "copy")


def test_a_copy_goes_on_and_leaves_the_original_untouched():
    tiny("straight").fit()
    tiny("run").fit(stop_at(3))
    before = files("run")
    Trainer(resume="run", out="copy").fit()
    assert files("run") == before
    assert_same_run("copy", "straight")


def test_an_environment_without_a_name_is_passed_again():
    tiny("straight", env=Drift).fit()
    tiny("run", env=lambda: Drift()).fit(stop_at(3))
    with pytest.raises(UsageError, match="Pass it again"):
        Trainer(resume="run").fit()
    Trainer(lambda: Drift(), resume="run").fit()
    assert rows("run", "epochs") == rows("straight", "epochs")


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        ({}, {"env": lambda: Drift()}),
        ({}, {"extra_loss": lambda batch, outputs: {}}),
        ({}, {"wrappers": [lambda env: env]}),
        ({"extra_reward": lambda rollout: {}}, {"extra_reward": None}),
    ],
)
def test_a_function_that_the_run_did_not_have_is_refused_like_a_named_one(stored, given):
    tiny("run", total_steps=128, **stored).fit()
    with pytest.raises(UsageError, match=f"{next(iter(given))} cannot change on resume"):
        Trainer(resume="run", **given)


def test_an_automatic_backend_goes_to_torch_when_the_kernels_no_longer_serve(capsys):
    tiny("run", total_steps=128).fit()
    tiny("fixed", total_steps=128, backend="fused").fit()
    assert Trainer(resume="run", total_steps=256).fit()["backend"] == "fused"
    assert capsys.readouterr().err == ""
    assert Trainer(resume="run", total_steps=384, precision="bf16").fit()["backend"] == "torch"
    assert "backend changes from fused to torch" in capsys.readouterr().err
    assert Trainer(resume="run", total_steps=512, precision="fp32").fit()["backend"] == "torch"
    with pytest.raises(UsageError, match="backend=fused cannot be combined with precision"):
        Trainer(resume="fixed", precision="bf16").fit()


def test_evaluation_that_begins_on_resume_picks_the_best_policy_anew():
    tiny("run", env=Drift, env_kwargs={"length": 2}, total_steps=256).fit()
    assert latest("run")["run"]["best_return"] > -9
    best = Path("run/best_policy.safetensors").read_bytes()
    Trainer(resume="run", eval_every=384).fit()
    assert Path("run/best_policy.safetensors").read_bytes() == best
    assert latest("run")["run"]["best_return"] == -np.inf
    score = Trainer(resume="run", total_steps=384).fit()["eval_return"]
    assert latest("run")["run"]["best_return"] == score


def test_user_state_comes_back_and_what_cannot_is_named(capsys):
    trainer = tiny("run")
    trainer.user_state |= {"level": np.arange(3), "file": object()}
    trainer.fit()
    assert "user_state['file']" in capsys.readouterr().err
    np.testing.assert_equal(Trainer(resume="run").user_state, {"level": np.arange(3)})


def test_a_folder_of_a_newer_format_is_refused():
    tiny("run").fit()
    Path("run/summary.json").write_text(json.dumps(summary("run") | {"format": 7}))
    with pytest.raises(UsageError, match="has format 7"):
        Trainer(resume="run")
