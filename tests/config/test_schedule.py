import pytest

from ppo_mpi import Trainer, UsageError
from ppo_mpi.config.flags import parse_flags
from ppo_mpi.config.values import read_options
from tests.support.core_envs import Counting, watch_the_loss
from tests.support.runs import assert_same_run, rows, tiny


def column(name, run="run"):
    return [row[name] for row in rows(run, "metrics")]


@pytest.mark.parametrize(
    "typed",
    [
        {"clip": "0:0.2,1e6:0"},
        {"Clip": " 0: 0.2; 1_000_000: 0,"},
        {"clip": {0: 0.2, 1e6: 0}},
        {"clip": [(0, 0.2), (1e6, 0)]},
        "clip=0:0.2,1e6:0",
        parse_flags(["--schedule", '{"clip": "0:0.2,1e6:0"}'])["schedule"],
    ],
    ids=str,
)
def test_a_schedule_reads_alike_however_it_is_written(typed):
    assert read_options({"schedule": typed}) == {"schedule": {"clip": "0:0.2,1000000:0.0"}}


def test_values_are_linear_between_the_points_and_hold_beyond_them():
    schedule = {"lr": "128:0.4,384:0.2", "batch_size": "0:32,512:65", "clip": "0:0.2,256:0"}
    tiny("run", schedule=schedule, total_steps=640).fit()
    assert column("lr") == pytest.approx([0.4, 0.4, 0.3, 0.2, 0.2])
    assert column("batch_size") == [32, 40, 48, 57, 65]
    assert column("clip") == pytest.approx([0.2, 0.1, 0, 0, 0])
    assert rows("run", "changes") == []
    Trainer(config="run/config.toml", out="again").fit()
    assert_same_run("run", "again")


def test_gamma_and_lambda_change_in_a_live_run(monkeypatch):
    shares = watch_the_loss(monkeypatch)
    options = {
        "schedule": {"gamma": "0:0,256:0.5"},
        "epochs": 1,
        "batch_size": 128,
        "total_steps": 384,
        "shards": 1,
    }
    tiny("run", env=Counting, gae_lambda=0, **options).fit(lambda t, *_: t.set_params(gae_lambda=1))
    # An episode's first step has the target 1 + γ.
    assert [share["target"].max() for share in shares] == pytest.approx([1, 1.25, 1.5])


def test_an_explicit_value_ends_that_option_s_schedule_also_over_a_resume(capsys):
    def steer(trainer, epoch, total_step):
        if epoch == 4:
            trainer.set_params(ent_coef=0.9)
        if epoch == 6:
            trainer.stop()

    schedule = {"ent_coef": "0:0,512:0.4", "vf_coef": "0:1,512:5"}
    tiny("run", schedule=schedule, total_steps=640, quiet=False).fit(steer)
    assert "ent_coef was set explicitly" in capsys.readouterr().out
    Trainer(resume="run").fit()
    assert column("ent_coef") == pytest.approx([0, 0.1, 0.9, 0.9, 0.9])
    assert column("vf_coef") == pytest.approx([1, 2, 3, 4, 5])


def test_a_resume_takes_a_new_schedule():
    tiny("run", total_steps=256).fit()
    Trainer(resume="run", total_steps=512, schedule={"lr": "0:0.8,512:0"}).fit()
    assert column("lr") == pytest.approx([3e-4, 3e-4, 0.4, 0.2])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"schedule": {"seed": "0:1"}}, "names seed. These can follow"),
        ({"schedule": {"clipp": "0:1"}}, "Did you mean clip"),
        ({"schedule": {"lr": 0.1}}, "step:value pairs"),
        ({"schedule": {"lr": "0:0,1,5:0,2"}}, "step:value pairs"),
        ({"schedule": "0:0.1"}, "clip=0:0.2"),
        ({"schedule": {"lr": "9:1,3:2"}}, "rising order"),
        ({"schedule": {"gamma": "0:0.9,5:1.1"}}, "at most 1"),
        ({"schedule": {"clip": "0:0,5:0.2"}}, "above 0"),
        (
            {"schedule": {"batch_size": "0:32,400:999"}},
            "schedule at step 400.*larger than the rollout",
        ),
        ({"schedule": {"lr": "0:1"}, "lr_schedule": "linear"}, "schedule for lr.*lr_schedule"),
        ({"schedule": {"batch_size": "0:32"}, "batch_auto": True}, "batch_size.*batch_auto"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        tiny("run", **options)


def test_asking_for_the_present_value_holds_a_scheduled_option_there():
    tiny("run", schedule={"ent_coef": "0:0,256:0,512:0.1"}).fit(
        lambda t, *_: t.set_params(ent_coef=0)
    )
    assert column("ent_coef") == [0, 0, 0, 0]
    assert len(rows("run", "changes")) == 1
