"""Any sequence of live changes, stops, kills, failures and resumes loses only what the docs say.

To run it at length: PPO_MPI_TEST_SEQUENCES=500 scripts/test tests/run/test_ending_sequences.py
"""

import os
import shutil
import signal
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from ppo_mpi import Trainer
from ppo_mpi.errors import TrainingError
from ppo_mpi.run import inbox, saving
from tests.support.endings import Crash, freeze, leave_request, saved_iteration, thaw, weights
from tests.support.faulty import Drift
from tests.support.runs import TINY, assert_same_run

KINDS = [
    {"algo": "ppo-ewma", "normalize_obs": True, "shards": 2},
    {"replay_iterations": 2, "prioritized": True, "normalize_reward": True},
    {"staleness": 1, "batch_schedule": "0:16,200:24"},
]
CHANGES = st.fixed_dictionaries(
    {},
    optional={
        "lr": st.sampled_from([1e-4, 1e-3]),
        "batch_size": st.sampled_from([8, 20, 32]),
        "num_envs": st.integers(4, 6),
        "rollout_steps": st.integers(8, 11),
        "epochs": st.integers(1, 3),
    },
)
ENDINGS = ["stop", "signal", "stop now", "step limit", "interrupt", "callback", "environment"]
ENDINGS += ["divergence", "kill"]


class Doomed(Drift):
    """Its next step raises once the flag is set."""

    fails = False

    def step(self, action):
        if Doomed.fails:
            raise Crash
        return super().step(action)


class Endings(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir="."))
        self.run, self.options = self.folder / "run", None
        self.patches = ExitStack()
        self.patches.enter_context(mock.patch.object(inbox, "_POLL_SECONDS", 0))
        # The earliest iteration that the next job may start after.
        self.safe = 0
        # The gradient steps behind each set of weights that the run has had.
        self.steps_behind, self.policy_steps = {}, 0

    @initialize(
        kind=st.sampled_from(KINDS), every=st.sampled_from([None, 100]), cheap=st.booleans()
    )
    def choose(self, kind, every, cheap):
        """Snapshots come at every iteration if they are `cheap`, and else only at the start."""
        self.cheap, pause = cheap, 0 if cheap else np.inf
        self.patches.enter_context(mock.patch.multiple(saving, LEAST_SECONDS=pause, SHARE=np.inf))
        sizes = {"num_envs": 4, "rollout_steps": 8, "batch_size": 16, "total_steps": None}
        self.options = TINY | sizes | kind | {"env": Doomed, "tensorboard": False}
        self.options["checkpoint_every"] = every

    @rule(
        changes=st.dictionaries(st.integers(1, 20), st.tuples(st.booleans(), CHANGES), max_size=3),
        ending=st.sampled_from(ENDINGS),
        last=st.integers(1, 20),
    )
    def job(self, changes, ending, last):
        trainer = self.resumed()
        assert trainer.metrics.get("iteration", 0) >= self.safe
        first, finished = trainer.grad_steps, []

        def callback(trainer, epoch, step):
            flat = trainer._task.policy.backend.tensors()
            self.steps_behind[flat["value_head.weight"].tobytes()] = step
            if step - first < last and step - first in changes:
                self.change(trainer, *changes[step - first])
            if step - first == last:
                finished.append(trainer.metrics.get("iteration", 0))
                self.end(trainer, ending, step)

        with suppress(Crash, KeyboardInterrupt):
            try:
                trainer.fit(callback)
            except TrainingError:
                assert ending == "divergence"
        Doomed.fails = False
        if ending == "kill":
            thaw(self.run)
        if ending in ("stop", "signal"):
            self.safe = finished[0] + 1
        elif self.cheap:
            self.safe = finished[0] + (ending == "environment")
        assert saved_iteration(self.run) >= self.safe

    def resumed(self):
        return Trainer(resume=self.run, max_grad_steps=None, force="max_grad_steps", **self.options)

    def change(self, trainer, by_control, values):
        if by_control and values:
            leave_request(self.run, command="set", values=values)
        else:
            trainer.set_params(**values)

    def end(self, trainer, ending, step):
        match ending:
            case "stop":
                trainer.stop()
            case "signal":
                signal.raise_signal(signal.SIGTERM)
            case "stop now":
                leave_request(self.run, command="stop", now=True)
            case "step limit":
                trainer.max_grad_steps = step
            case "interrupt":
                raise KeyboardInterrupt
            case "callback":
                raise Crash
            case "environment":
                Doomed.fails = True
            case "divergence":
                trainer.lr = 1e30
            case "kill":
                freeze(self.run)

    @invariant()
    def the_policy_is_sound_and_never_goes_back(self):
        if self.run.exists():
            head = weights(self.run)["value_head.weight"]
            assert np.abs(head).max() < 10
            steps = self.steps_behind.get(head.tobytes(), 0)
            assert steps >= self.policy_steps
            self.policy_steps = steps

    def teardown(self):
        self.patches.close()
        if self.run.exists():
            self.ends_like_one_job_that_makes_the_recorded_changes()
        shutil.rmtree(self.folder)

    def ends_like_one_job_that_makes_the_recorded_changes(self):
        end = max(self.steps_behind.values()) + 12

        def stop_at_the_end(trainer, epoch, step):
            if step >= end:
                trainer.stop()

        self.resumed().fit(stop_at_the_end)
        again = self.folder / "again"
        Trainer(out=again, replay_changes=self.run, **self.options).fit(stop_at_the_end)
        assert_same_run(self.run, again)


TestEndings = Endings.TestCase
TestEndings.settings = settings(
    max_examples=int(os.environ.get("PPO_MPI_TEST_SEQUENCES", 12)), stateful_step_count=6
)
