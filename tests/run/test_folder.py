"""A run folder that someone tidies, renames or deletes."""

import shutil
from pathlib import Path

import pytest

from ppo_mpi import Trainer, UsageError
from tests.support.endings import fail, files, kill, saved_iteration
from tests.support.runs import assert_same_run, summary, tiny


@pytest.mark.parametrize("ending", ["finished", "killed"])
def test_a_run_whose_checkpoints_were_deleted_is_not_started_over(ending):
    trainer = tiny("run", checkpoint_every=128)
    trainer.fit() if ending == "finished" else kill(trainer, 6)
    shutil.rmtree("run/checkpoints")
    before = files("run")
    with pytest.raises(UsageError, match=r"checkpoints of run are gone.*warm_start='run'"):
        Trainer(resume="run", env="CartPole-v1")
    assert files("run") == before


@pytest.mark.parametrize("names", ["config.toml", "config.toml given.json summary.json"])
def test_whole_checkpoints_are_enough_to_resume(names):
    tiny("run", total_steps=256).fit()
    for name in names.split():
        Path("run", name).unlink()
    with pytest.raises(UsageError, match="Continue it with `resume`"):
        tiny("run")
    Trainer(resume="run", total_steps=512).fit()
    Trainer(config="run/config.toml", out="again", total_steps=512).fit()
    assert_same_run("run", "again")


@pytest.mark.parametrize("ending", ["finished", "failed"])
@pytest.mark.parametrize(
    ("remove", "found"), [(lambda: Path("run").rename("moved"), "moved"), (None, "run-recovered")]
)
def test_a_job_whose_folder_is_taken_away_saves_its_work_and_leaves_the_next_run_alone(
    remove, found, ending, capsys
):
    others = {}

    def start_another(trainer, epoch, step):
        if step == 20:
            remove() if remove else shutil.rmtree("run")
            tiny("run", seed=1, total_steps=128).fit()
            others.update(files("run"))

    trainer = tiny("run", checkpoint_every=128)
    trainer.fit(start_another) if ending == "finished" else fail(trainer, 7, start_another)
    assert files("run") == others
    assert f"The run goes on in {Path(found).absolute()}." in capsys.readouterr().err
    assert summary(found)["out"] == str(Path(found).absolute())
    assert saved_iteration(found) == (4 if ending == "finished" else 3)
    if ending == "finished":
        assert trainer.out == Path(found).absolute()
    Trainer(resume=found).fit()
    tiny("straight").fit()
    assert_same_run(found, "straight")
    assert "seed = 0" in Path(found, "config.toml").read_text()
