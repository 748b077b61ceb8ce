"""Put a run together from its parts, and take it apart again however it ends."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from ppo_mpi.algorithms.interface import Context
from ppo_mpi.algorithms.learner import TRAILER
from ppo_mpi.algorithms.training import Training
from ppo_mpi.backends.choice import cpu_lacks_bfloat16
from ppo_mpi.config import LIVE_OPTIONS, Config
from ppo_mpi.errors import UsageError
from ppo_mpi.functional.streams import policy_seed
from ppo_mpi.job.boundary import Coordinator, Leader
from ppo_mpi.job.checkpointing import Checkpointer
from ppo_mpi.job.iteration import Run
from ppo_mpi.job.recorder import Recorder
from ppo_mpi.job.requests import PendingRequests
from ppo_mpi.job.rescue import Rescue
from ppo_mpi.job.sinks import Sinks
from ppo_mpi.job.snapshots import Snapshots
from ppo_mpi.job.start import RunStart, progress_of
from ppo_mpi.job.steering import Request, Steering
from ppo_mpi.metrics.console import Console
from ppo_mpi.metrics.tensorboard import TensorBoardSink
from ppo_mpi.metrics.timing import Stopwatch
from ppo_mpi.options.files import config_text
from ppo_mpi.options.naming import name_of
from ppo_mpi.parallel.questions import Questions, questions_of
from ppo_mpi.parallel.sentinel import sentinel
from ppo_mpi.parallel.signals import STOP_SIGNALS
from ppo_mpi.parallel.sums import ShardSum, shard_sum
from ppo_mpi.parallel.threads import available_cores, compute_threads
from ppo_mpi.parallel.watchdog import DEFAULT_TIMEOUT, Failure, Watchdog
from ppo_mpi.parallel.world import AgreedUsageError, World
from ppo_mpi.state import RunState
from ppo_mpi.storage.folder import RunFolder, new_folder
from ppo_mpi.storage.names import CHANGES
from ppo_mpi.tasks.interface import Task

# Imports, downloads and the first compile make no measurable progress, so they get longer.
_START_UP_TIMEOUT = 300.0


class Job:
    def __init__(
        self,
        start: RunStart,
        state: RunState,
        pending: PendingRequests,
        world: World,
        console: Console,
    ) -> None:
        self._start, self._state, self._pending = start, state, pending
        self._world, self._console = world, console

    @contextmanager
    def running(self) -> Iterator[Run]:
        """Collective. All that can be refused is checked before the run folder is touched."""
        world, rescue = self._world, Rescue()
        watchdog = Watchdog(world, rescue.report, rescue.answer)
        timeout = self._start.config.timeout or (DEFAULT_TIMEOUT if world.size > 1 else None)
        with (
            STOP_SIGNALS,
            sentinel(world),
            world.sharing_memory(),
            questions_of(world) as questions,
            watchdog.watching(timeout and max(timeout, _START_UP_TIMEOUT)),
            # Twice: a failure must end the job before the clean-up, which can also fail.
            watchdog.guarding(),
            ExitStack() as resources,
            watchdog.guarding(),
        ):
            run = rescue.run = self._build(resources, questions)
            STOP_SIGNALS.reclaim()
            watchdog.set_timeout(timeout)
            try:
                yield run
            except AgreedUsageError as error:  # all ranks go on, so the watchdog lets it pass
                failure = Failure(0, f"failed: {error}", is_a_fault=False)
                questions.session(rescue.answer, partial(rescue.report, failure))
                raise
            finally:
                self._start.out = (run.folder and run.folder.moved_to) or self._start.out
            self._say_goodbye(run.recorder.summary)

    def _build(self, resources: ExitStack, questions: Questions) -> Run:
        start, state, world, console = self._start, self._state, self._world, self._console
        resources.callback(console.end_progress)
        resources.enter_context(compute_threads(start.config.threads))
        sinks = world.on_root(lambda: Sinks(start.config, console.warn))
        task = world.together(lambda: resources.enter_context(closing(self._task())))
        _check_one_backend(task, world)
        resources.enter_context(compute_threads(start.config.threads))  # for what the task loaded
        self._pending.env_params = getattr(task, "env_params", ())
        context, *others = _contexts(task, state, world, console)
        training = Training([context, *others], lambda own: _gradient_sum(own, resources))
        snapshots = Snapshots(context, task, training, console.warn)
        checkpointer = Checkpointer(context, task, training, snapshots, questions, console)
        if start.checkpoint:
            checkpointer.restore(start)
        else:
            task.begin()
            if context.policy.user_modules.modules:  # each rank may have drawn its own weights
                first = world.broadcast(training.state_dict())
                world.together(partial(training.load_state_dict, first))
        start.checkpoint = None

        folder = world.on_root(lambda: self._folder(task.config, resources))
        start.out, started_at = world.broadcast((start.out, time.time()))
        self._say_hello(task)
        if folder and sinks:
            resources.callback(sinks.close)
            events = (
                [TensorBoardSink(folder.path, state.env_steps)] if task.config.tensorboard else []
            )
            sinks.open(folder.path, [*events])
        leader = self._leader(context, task, folder) if folder else None
        if folder and leader:
            checkpointer.attach(folder, leader, start.given)
        resume = {"iteration": state.iteration, "env_steps": state.env_steps, "ranks": world.size}
        facts = {name: getattr(task.config, name) for name in ("shards", "backend", "vector")}
        facts |= {"ranks": world.size, "out": str(start.out), "started_at": started_at}
        facts["resumes"] = [*start.resumes, resume] if start.source else []
        return Run(
            *(context, task, training),
            Coordinator(world, state, self._pending, console, leader),
            checkpointer,
            Recorder(task.config, state, console, folder, sinks, facts),
            *(self._pending, folder),
            Stopwatch(world.pulse, state.metrics.get("seconds", 0.0)),
        )

    def _task(self) -> Task:
        arguments = self._start.config, self._state, self._world, self._console.warn
        if self._start.config.lm:
            from ppo_mpi.tasks.text.task import TextTask

            return TextTask(*arguments)
        from ppo_mpi.envs.factory import SeveralAgents
        from ppo_mpi.tasks.gym.task import EnvTask

        with suppress(SeveralAgents):  # only making the environment tells
            return EnvTask(*arguments)
        from ppo_mpi.tasks.multi_agent.task import AgentsTask

        return AgentsTask(*arguments)

    def _folder(self, config: Config, resources: ExitStack) -> RunFolder:
        start = self._start
        start.out = start.out or new_folder(config.lm or name_of(config.env), config.scratch)
        folder = resources.enter_context(closing(RunFolder(start.out, self._console.warn)))
        if start.source is None:
            folder.create(config_text(config), start.given)
        elif start.source != start.out:
            folder.copy_run(start.source, start.checkpoint_path)
        elif progress_of(start.source) != start.progress:
            raise UsageError(f"Another job wrote to {start.source} meanwhile. Resume it again.")
        else:
            folder.reopen(start.checkpoint_path, config_text(config), start.given)
        folder.rewind(self._state.iteration, start.held_changes + start.lost_changes)
        return folder

    def _leader(self, context: Context, task: Task, folder: RunFolder) -> Leader:
        start, console = self._start, self._console
        steering = Steering(
            task.config,
            start.steering,
            start.lost_changes,
            check_memory=task.check_memory,
            record=partial(folder.append, CHANGES),
            say=console.say,
            warn=console.warn,
        )
        if live := {k: v for k, v in start.overrides.items() if k in LIVE_OPTIONS}:
            steering.ask(Request(live, "resume"))
        leader = Leader(steering, folder, context)
        leader.wants_checkpoint = bool(start.overrides or start.resharded or start.undid_changes)
        return leader

    def _say_hello(self, task: Task) -> None:
        config, state, world, say = task.config, self._state, self._world, self._console.say
        plan, source = state.plan, self._start.source
        say(
            f"{config.algo} on {task.title}, preset {config.preset or 'none'}, in {self._start.out}"
        )
        say(f"backend {config.backend}: {task.why_this_backend}")
        say(
            f"ranks {world.size}, shards {config.shards}, num_envs {plan.num_envs}, rollout_steps "
            f"{plan.rollout_steps}, batch_size {plan.batch_size}, epochs {plan.epochs}, "
            f"lr {plan.lr:g}"
        )
        if source:
            say(f"Resuming {source} after iteration {state.iteration}, step {state.env_steps:,}.")
        if self._start.backend_before not in (None, config.backend):
            self._console.warn(
                f"The backend changes from {self._start.backend_before} to {config.backend}, which "
                "rounds differently, so this resume is not exact."
            )
        if (config.precision, config.device) == ("bf16", "cpu") and cpu_lacks_bfloat16():
            self._console.warn(
                "This CPU has no bfloat16 instructions, so precision=bf16 is emulated and can be "
                "many times slower. Use --precision fp32."
            )
        # A launcher that binds each rank to a core hides the others from it.
        cores = available_cores() if world.size == 1 else os.cpu_count() or 1
        if world.host_size * config.threads < cores:
            ranks = max(cores // config.threads, 1)
            say(f"This host has {cores} cores, and some lie idle. Use them with: --ranks {ranks}")

    def _say_goodbye(self, summary: dict[str, object]) -> None:
        how = "Finished at" if summary["status"] == "finished" else "Stopped by"
        self._console.say(
            f"{how} {summary['reason']}, after {self._state.env_steps:,} steps. "
            f"The run is in {summary['out']}"
        )


def _check_one_backend(task: Task, world: World) -> None:
    """Collective. The kernels may compile on one host and not on another."""
    found = world.allgather((task.config.backend, task.why_this_backend))
    names = [name for name, _ in found]
    if len(set(names)) > 1:
        rank = names.index("torch")
        raise AgreedUsageError(
            f"Rank {rank} took the torch backend, because {found[rank][1]}, and other ranks did "
            "not. Mend its install, or use --backend torch."
        )


def _contexts(task: Task, state: RunState, world: World, console: Console) -> Iterator[Context]:
    for number, (name, policy) in enumerate(task.policies.items()):
        config = replace(task.config, seed=policy_seed(task.config.seed, number))
        yield Context(config, state, policy, world, console.warn, name)


def _gradient_sum(context: Context, resources: ExitStack) -> ShardSum:
    config, world, length = context.config, context.world, context.backend.size + TRAILER
    ordered = config.reduce == "ordered"
    if config.device == "cpu":
        return shard_sum(world, config.shards, length, ordered)
    from ppo_mpi.parallel import device_sums, nccl

    if world.size > 1 and ordered:
        return device_sums.StagedSum(world, config.shards, length, config.device)
    if world.size > 1:
        world.together(lambda: nccl.check_one_gpu_a_rank(world))
        resources.enter_context(nccl.process_group(world))
    return device_sums.DeviceSum(world, config.shards, length, config.device)
