import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from ppo_mpi import Trainer
from tests.support.runs import rows, tiny


def scalars(run, tag):
    reader = event_accumulator.EventAccumulator(str(Path(run, "tensorboard"))).Reload()
    return [(event.step, event.value) for event in reader.Scalars(tag)]


def as_the_server_reads(run, tag):
    reader = plugin_event_accumulator.EventAccumulator(str(Path(run, "tensorboard"))).Reload()
    return [(event.step, event.tensor_proto.float_val[0]) for event in reader.Tensors(tag)]


def logged(run, name):
    found = [row for row in rows(run, "metrics") if row.get(name) is not None]
    assert found
    return [(row["env_steps"], pytest.approx(row[name])) for row in found]


def test_tensorboard_reads_back_what_the_logs_hold():
    long_name = "température/" + "x" * 200
    trainer = tiny("a", eval_every=256, eval_episodes=1)
    trainer.fit(lambda t, *_: t.log(**{long_name: -1.5}))
    for name in "episode_return", "eval_return", "batch_size", "noise_scale", long_name:
        assert scalars("a", name) == logged("a", name)
    last_epochs = [pytest.approx(row["loss_value"]) for row in rows("a", "epochs")[1::2]]
    assert scalars("a", "loss_value") == list(zip((128, 256, 384, 512), last_epochs, strict=True))


@pytest.mark.parametrize("read", [scalars, as_the_server_reads])
def test_steps_that_a_resume_repeats_are_shown_once(read):
    tiny("a", total_steps=256).fit()
    shutil.copytree("a/checkpoints", "early")
    Trainer(resume="a", total_steps=640, quiet=True).fit()
    # As after a crash: the events are ahead of the newest checkpoint.
    shutil.rmtree("a/checkpoints")
    shutil.move("early", "a/checkpoints")
    Trainer(resume="a", total_steps=512, lr=0.01, quiet=True).fit()
    assert [step for step, _ in read("a", "lr")] == [128, 256, 384, 512]
    assert read("a", "lr") == logged("a", "lr")


def test_a_copy_of_a_run_has_its_whole_history():
    tiny("a", total_steps=256).fit()
    Trainer(resume="a", out="b", total_steps=512, quiet=True).fit()
    assert [step for step, _ in scalars("b", "lr")] == [128, 256, 384, 512]
    assert as_the_server_reads("b", "entropy")[:2] == scalars("a", "entropy")


def test_events_can_be_turned_off():
    tiny("a", total_steps=128, tensorboard=False).fit()
    assert not list(Path("a").rglob("*tfevents*"))
