"""Put a run together from its parts, and take it apart again however it ends."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ppo_mpi.base.files import CALLS, CHANGES
from ppo_mpi.base.messages import Console, log, show
from ppo_mpi.base.streams import policy_seed
from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import LIVE_OPTIONS, Config
from ppo_mpi.config.plan import plan_for
from ppo_mpi.errors import WriteError, spelled
from ppo_mpi.learn.learner import Learner
from ppo_mpi.learn.state import Call, Context, RunState
from ppo_mpi.nets.backend import TRAILER
from ppo_mpi.parallel.process import available_cores, compute_threads
from ppo_mpi.parallel.signals import STOP_SIGNALS
from ppo_mpi.parallel.sums import ShardSum, shard_sum
from ppo_mpi.parallel.watchdog import DEFAULT_TIMEOUT, INTERRUPTED, Failure, Watchdog, sentinel
from ppo_mpi.parallel.world import AgreedUsageError, World
from ppo_mpi.run.changes import Changes, Request
from ppo_mpi.run.failures import DIVERGED, debugging_advice
from ppo_mpi.run.fingerprint import fingerprint, of_objects
from ppo_mpi.run.folder import RunFolder, new_folder
from ppo_mpi.run.handover import Handover
from ppo_mpi.run.inbox import Inbox
from ppo_mpi.run.logs import Logs
from ppo_mpi.run.provenance import record_provenance
from ppo_mpi.run.saving import Due, Saver
from ppo_mpi.run.sinks import Sinks
from ppo_mpi.run.start import RunStart
from ppo_mpi.run.steering import PendingRequests, Steering
from ppo_mpi.run.trackers import sink_factories
from ppo_mpi.tasks.backends import cpu_lacks_bfloat16
from ppo_mpi.tasks.task import Task

# Imports, downloads and the first compile make no measurable progress, so they get longer.
_START_UP_TIMEOUT = 300.0
_SECONDS_FOR_LAST_SAVE = 30.0


class Run:
    """All that the loop in `trainer.py` works with. Its public methods are collective."""

    task: Task
    # By policy.
    learners: dict[str, Learner]
    steering: Steering
    saver: Saver
    logs: Logs

    def __init__(
        self,
        start: RunStart,
        state: RunState,
        pending: PendingRequests,
        world: World,
        console: Console,
        handover: Handover,
        callback: object = None,
    ) -> None:
        self.state, self.pending, self.world = state, pending, world
        self._start, self._console, self._callback = start, console, callback
        self._handover = handover
        # On rank 0, once the run is built.
        self._folder: RunFolder | None = None
        # Where a resumed run's checkpoint stands.
        self._stored_at = start.checkpoint and (state.iteration, len(state.calls))

    @contextmanager
    def opened(self) -> Iterator["Run"]:
        """All that can be refused is checked before the run folder is touched."""
        world, start = self.world, self._start
        watchdog = Watchdog(world, self._report_failure)
        timeout = start.config.timeout or (DEFAULT_TIMEOUT if world.size > 1 else None)
        with (
            self._console,
            STOP_SIGNALS,
            sentinel(world),
            world.sharing_memory(),
            watchdog.watching(timeout and max(timeout, _START_UP_TIMEOUT)),
            ExitStack() as resources,
        ):
            try:
                # Again: a failure must end the job before the clean-up, which can also fail.
                with watchdog.guarding():
                    self._build(resources)
                    STOP_SIGNALS.reclaim()
                    watchdog.set_timeout(timeout)
                    yield self
            finally:
                start.out = self._folder.out if self._folder else start.out

    def follow(self) -> None:
        """After user code has run: take up what it did to the models."""
        for learner in self.learners.values():
            learner.follow()

    def call_envs(self, call: Call) -> None:
        def call_each() -> None:
            for collector in self.task.collectors:
                collector.call(call)

        self.world.together(call_each)
        self.saver.task_may_change(call)
        self.state.calls.append(call)
        if self._folder:
            shown = [call[0], fingerprint(call[1], self.task.config)]
            self._folder.append(CALLS, {"iteration": self.state.iteration, "call": shown})

    def save(self, due: Due) -> None:
        answer = self.saver.save(due)
        with suppress(WriteError):  # the save has warned of it
            self._write_summary()
        self.steering.checkpointed(answer)

    def end(self, limit: str | None, due: Due | None = None, at_boundary: bool = True) -> None:
        """At a `limit`, or else because it was stopped. Only a boundary can be checkpointed."""
        state, saver = self.state, self.saver
        STOP_SIGNALS.hold_off_interrupts(_SECONDS_FOR_LAST_SAVE)
        if at_boundary and (due or self._stored_at != (state.iteration, len(state.calls))):
            try:
                self.steering.checkpointed(saver.checkpoint("kept"))
            except WriteError:
                with suppress(WriteError):
                    saver.write_policies()  # they are smaller, and may still fit
                raise
        elif limit and not at_boundary:
            saver.check_replicas()
        # A run that has reached its goal has the policy that was asked for, however early that is.
        is_complete = limit not in (None, "max_minutes")
        if self._folder and (at_boundary or limit) and not saver.write_policies(is_complete):
            log.info(
                "The policy files keep the later weights that an earlier job saved, at "
                f"gradient step {saver.policy_grad_steps:,}."
            )
        for learner in self.learners.values():
            learner.end()
        reason = limit or self.steering.stop or ""
        self._record_end("finished" if limit else "stopped", reason)
        self.logs.facts = self.world.broadcast(self.logs.facts)
        self._start.out = Path(self.logs.facts["out"])  # the folder may have moved
        log.info(
            f"{'Finished at' if limit else 'Stopped by'} {reason}, after {state.env_steps:,} "
            f"steps. The run is in {self.logs.facts['out']}"
        )

    def _write_summary(self, sync: bool = False, **facts: Any) -> None:
        facts["vector"] = getattr(self.task, "vector", self.task.config.vector)
        if any(learner.has_left_kernels for learner in self.learners.values()):
            facts["backend"] = "torch"
        self.logs.write_summary(sync, saved=self.saver.on_disk, **facts)

    def _record_end(self, status: str, reason: str, **details: Any) -> None:
        self._console.end_progress()
        self._write_summary(True, status=status, reason=reason, **details)
        if self._folder:
            self.steering.ended(status)

    def _report_failure(self, failure: Failure) -> None:
        """On rank 0; often on the watchdog's thread, while the main one is stuck or at work."""
        if not (folder := self._folder):
            return
        saver, config = self.saver, self.task.config
        with suppress(OSError):  # a full disk may be what failed
            if failure.status == INTERRUPTED:
                self._record_end("stopped", "a second SIGINT")
            else:
                self._record_end(
                    "failed",
                    f"rank {failure.rank} {failure.text}",
                    failed_in=failure.stage if saver.is_sound else DIVERGED,
                    # Changes after this iteration may be to blame.
                    suspect_after=min(saver.sound_iteration, self.state.iteration - 1),
                )
        if saver.checkpoint_iteration is None or folder.lacks_checkpoint():
            text = f"{folder.path} has no checkpoint, so {spelled('--resume')} starts the run over."
        else:
            text = f"{folder.path} holds the run up to iteration {saver.checkpoint_iteration}. "
            text += spelled("Go on with --resume.")
        with suppress(OSError):
            if failure.is_a_fault and not config.scratch:
                text += "\n" + debugging_advice(folder.path, config, failure.evidence)
            show(text, sys.stderr)
        folder.release()  # an aborted job never closes it

    def _build(self, resources: ExitStack) -> None:
        start, state, world = self._start, self.state, self.world
        resources.callback(self._console.end_progress)
        resources.enter_context(compute_threads(start.config.threads))
        objects = of_objects(start.config, self._callback) if world.is_root else {}
        sinks = Sinks(world.on_root(lambda: sink_factories(start.config)) or [])
        build = partial(start.build_task, state, world)
        self.task = task = world.together(lambda: resources.enter_context(closing(build())))
        _check_ranks_alike(task, world)
        resources.enter_context(compute_threads(start.config.threads))  # for what the task loaded
        config, state.plan = task.config, plan_for(task.config)
        fitted = {name: getattr(config, name) for name in start.chosen}
        start.config = replace(start.config, shards=config.shards, **fitted)
        self.pending.start_from(fitted)
        self.pending.env_params = getattr(task, "env_params", ())
        contexts = [
            Context(state, policy, world, policy_seed(config.seed, number), name)
            for number, (name, policy) in enumerate(task.policies.items())
        ]
        self.learners = {
            own.name: Learner(own, partial(_gradient_sum, own, resources)) for own in contexts
        }
        self.saver = Saver(start, state, world, task, self.learners, self._callback)
        self.saver.begin()
        if self._handover.give_to(task.policies, world):
            self._begin_from_edits()
            objects["model before fit"] = "changed"
        self.steering = Steering(contexts[0], self.pending, self._console, self.saver)

        self.saver.folder = folder = world.on_root(lambda: self._open_folder(config, resources))
        start.out, started_at = world.broadcast((start.out, time.time()))
        self._say_hello(task)
        if folder:
            resources.callback(sinks.close)
            sinks.open(folder.path, start.config, state.env_steps)
            self._lead(folder)
            record_provenance(folder, config, state.iteration, objects, start.overrides)
        resume = {"iteration": state.iteration, "env_steps": state.env_steps, "ranks": world.size}
        facts = {name: getattr(config, name) for name in ("shards", "backend")}
        facts |= {"ranks": world.size, "out": str(start.out), "started_at": started_at}
        facts["resumes"] = [*start.resumes, resume] if start.source else []
        self.logs, self._folder = Logs(state, world, self._console, folder, sinks, facts), folder
        self._write_summary()

    def _begin_from_edits(self) -> None:
        self.state.was_edited = True
        self.follow()
        self.saver.begin_from_edits()
        if of_task := getattr(self.task, "begin_from_edits", None):
            of_task()

    def _open_folder(self, config: Config, resources: ExitStack) -> RunFolder:
        start = self._start
        start.out = start.out or new_folder(config.lm or name_of(config.env), config.scratch)
        folder = resources.enter_context(closing(RunFolder(start.out)))
        start.prepare(folder, config, self.state.iteration)
        return folder

    def _lead(self, folder: RunFolder) -> None:
        start, inbox = self._start, Inbox(lambda: folder.path)
        self.saver.changes = changes = Changes(
            self.task.config,
            start.steering,
            start.lost_changes,
            check_memory=self.task.check_memory,
            record=partial(folder.append, CHANGES),
            publish=inbox.publish,
        )
        if live := {k: v for k, v in start.overrides.items() if k in LIVE_OPTIONS}:
            changes.ask(Request(live, "resume"))
        self.steering.lead(changes, inbox)

    def _say_hello(self, task: Task) -> None:
        config, state, world = task.config, self.state, self.world
        plan, source = state.plan, self._start.source
        log.info(
            f"{config.algo} on {task.title}, preset {config.preset or 'none'}, in {self._start.out}"
        )
        log.info(f"backend {config.backend}: {task.why_this_backend}")
        log.info(
            f"ranks {world.size}, shards {config.shards}, num_envs {plan.num_envs}, rollout_steps "
            f"{plan.rollout_steps}, batch_size {plan.batch_size}, epochs {plan.epochs}, "
            f"lr {plan.lr:g}"
        )
        if source:
            log.info(
                f"Resuming {source} after iteration {state.iteration}, step {state.env_steps:,}."
            )
        if self._start.backend_before not in (None, config.backend):
            log.warning(
                f"The backend changes from {self._start.backend_before} to {config.backend}, which "
                "rounds differently, so this resume is not exact."
            )
        if (config.precision, config.device) == ("bf16", "cpu") and cpu_lacks_bfloat16():
            log.warning(
                "This CPU has no bfloat16 instructions, so precision=bf16 is emulated and can be "
                "many times slower. Use --precision fp32."
            )
        # A launcher that binds each rank to a core hides the others from it.
        cores = available_cores() if world.size == 1 else os.cpu_count() or 1
        if world.host_size * config.threads < cores:
            ranks = max(cores // config.threads, 1)
            log.info(
                f"This host has {cores} cores, and some lie idle. Use them with: --ranks {ranks}"
            )


def _check_ranks_alike(task: Task, world: World) -> None:
    """Collective. The kernels may compile on one host and not on another."""
    found = world.allgather((task.config.backend, task.why_this_backend, task.config.num_envs))
    if len(sizes := sorted({size // task.config.shards for *_, size in found})) > 1:
        raise AgreedUsageError(
            f"The ranks' simulators differ in size, from {sizes[0]} to {sizes[-1]} environments. "
            "Build each with the same number."
        )
    names = [name for name, *_ in found]
    if len(set(names)) > 1:
        rank = names.index("torch")
        raise AgreedUsageError(
            f"Rank {rank} took the torch backend, because {found[rank][1]}, and other ranks did "
            "not. Mend its install, or use --backend torch."
        )


def _gradient_sum(context: Context, resources: ExitStack) -> ShardSum:
    config, world, length = context.plan, context.world, context.backend.size + TRAILER
    ordered = config.reduce == "ordered"
    if config.device == "cpu":
        return shard_sum(world, config.shards, length, ordered)
    from ppo_mpi.parallel import device_sums

    if world.size > 1 and ordered:
        return device_sums.StagedSum(world, config.shards, length, config.device)
    if world.size > 1:
        world.together(lambda: device_sums.check_one_gpu_a_rank(world))
        resources.enter_context(device_sums.process_group(world))
    return device_sums.DeviceSum(world, config.shards, length, config.device)
