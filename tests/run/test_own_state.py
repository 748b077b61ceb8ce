"""What a user keeps in `user_state`, or in a callback, comes back as it was."""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import IntEnum
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from ppo_mpi import Trainer, UsageError
from tests.support.jobs import python
from tests.support.runs import TINY, assert_same_run, tiny


class Stage(IntEnum):
    EASY = 0
    HARD = 1


class Point(NamedTuple):
    x: float
    y: float


@dataclass(frozen=True, slots=True)
class Goal:
    at: Point
    stage: Stage


class Tally:
    def __init__(self, first):
        self.seen = [first]


def test_objects_come_back_with_their_classes():
    @dataclass
    class Curriculum:
        goals: deque
        tries: dict = field(default_factory=lambda: defaultdict(list, {Stage.HARD: [1]}))

    values = {
        "own": Curriculum(deque([Goal(Point(1.0, 2.0), Stage.HARD)], maxlen=3)),
        "standard": [Counter("aab"), OrderedDict(b=1, a=2), SimpleNamespace(z=1j), range(2, 9, 3)],
        "others": (Path("a/b"), datetime(2030, 1, 2, 3), timedelta(1, 2), {Stage.EASY}),
    }
    trainer = tiny("run", total_steps=128)
    trainer.user_state |= values | {"tally": Tally(7), "rng": np.random.RandomState(3)}
    trainer.fit()
    back = Trainer(resume="run").user_state
    assert (type(tally := back.pop("tally")), tally.seen) == (Tally, [7])
    assert back.pop("rng").rand() == np.random.RandomState(3).rand()
    assert back == values
    assert repr(back) == repr(values)


def test_a_multiplier_can_still_be_trained_and_a_handle_is_left_out(capsys):
    trainer = tiny("run", total_steps=128)
    with open("notes.txt", "w") as notes:
        trainer.user_state |= {"multiplier": torch.ones(2, requires_grad=True), "notes": notes}
        trainer.fit()
    assert "user_state['notes'] is a handle" in capsys.readouterr().err
    (multiplier,) = Trainer(resume="run").user_state.values()
    (3 * multiplier).sum().backward()
    assert multiplier.grad.tolist() == [3, 3]


def test_state_that_a_resume_would_lose_is_refused():
    trainer = tiny("run")
    trainer.user_state["critic"] = torch.nn.Linear(2, 1)
    with pytest.raises(UsageError, match=r"user_state\['critic'\] holds.*Linear.*state_dict"):
        trainer.fit()


def test_an_object_outlives_a_job_that_lacks_its_class_and_nothing_is_imported_for_it():
    Path("levels.py").write_text("class Level:\n    pass\n")
    first = f"""
import levels, ppo_mpi
trainer = ppo_mpi.Trainer(out="run", **{TINY!r})
trainer.user_state["level"] = level = levels.Level()
level.number = 4
trainer.fit()
"""
    assert python("-c", first).returncode == 0
    trainer = Trainer(resume="run", total_steps=640)
    trainer.user_state["level"].number += 1
    trainer.fit()
    assert "levels" not in sys.modules

    trainer = Trainer(resume="run")
    exec("class Level: pass", late := {"__name__": "__main__"})
    trainer.fit()
    assert (type(level := trainer.user_state["level"]), level.number) == (late["Level"], 5)


def test_a_callback_with_a_state_dict_goes_on_where_it_was():
    class Decay:
        def __init__(self, stop_at=None):
            self.calls, self.stop_at = 0, stop_at

        def __call__(self, trainer, epoch, step):
            self.calls += 1
            trainer.lr = 0.01 / self.calls
            if step == self.stop_at:
                trainer.stop()

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    tiny("whole").fit(Decay())
    tiny("run").fit(Decay(stop_at=10))
    Trainer(resume="run").fit(Decay())
    assert_same_run("whole", "run")
