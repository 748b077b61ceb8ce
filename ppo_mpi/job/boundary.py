"""One decision, everywhere: the exchange that all ranks make at each boundary."""

import time
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple

from ppo_mpi.algorithms.interface import Context
from ppo_mpi.batch.plan import Plan, most_steps_ahead
from ppo_mpi.config import LIVE_OPTIONS
from ppo_mpi.envs.group import Call
from ppo_mpi.errors import UsageError
from ppo_mpi.job.requests import PendingRequests
from ppo_mpi.job.steering import Boundary, Request, Steering
from ppo_mpi.metrics.console import Console
from ppo_mpi.options.values import read_live_values
from ppo_mpi.parallel.signals import STOP_SIGNALS
from ppo_mpi.parallel.world import World
from ppo_mpi.state import RunState
from ppo_mpi.storage.folder import RunFolder
from ppo_mpi.storage.inbox import Inbox, Reply

_SECONDS_BETWEEN_LOOKS = 0.5
_CONTROL = "the control command"


class Decision(NamedTuple):
    """Rank 0's broadcast. `plan` and `asked` are None while they stay as they were."""

    plan: Plan | None = None
    asked: dict[str, Any] | None = None
    calls: tuple[Call, ...] = ()
    checkpoint: bool = False
    # The limit that the run has reached.
    limit: str | None = None
    # Whether to stop without finishing the iteration, and how often a long epoch asks again.
    abandon: bool = False
    steps_between_looks: int = 0
    # The snapshot that the ranks must keep.
    sound_boundary: int = 0


class Leader:
    """Rank 0's part: it hears every source of change, and decides."""

    def __init__(self, steering: Steering, folder: RunFolder, context: Context) -> None:
        self.steering, self._folder, self._inbox = steering, folder, Inbox(lambda: folder.path)
        self._config, self._state, self._policy = context.config, context.state, context.policy
        self.stop: str | None = None
        self.wants_checkpoint = self._abandon = False
        self.has_snapshots, self.sound_boundary = False, 0
        self._last_look, self._steps_between_looks = (0.0, context.state.grad_steps), 16
        self._started = self._checkpointed = time.monotonic()
        self._first_iteration = context.state.iteration
        self._awaiting_checkpoint: list[Reply] = []
        self._awaiting_stop: list[Reply] = []
        self._asked_of: Any = None
        self._published: Plan | None = None

    def decide(self, pending: PendingRequests, before_rollout: bool) -> Decision:
        state, steering = self._state, self.steering
        for values in pending.requests:
            steering.ask(Request(values, "python"))
        look = self.look()
        at = Boundary(
            state.epoch + 1, state.iteration + before_rollout, state.env_steps, before_rollout
        )
        plan = steering.decide(at, self._policy.noise)
        self._publish()
        asked, asked_of = None, (steering.config, steering.waiting_values())
        if asked_of != self._asked_of:
            self._asked_of = asked_of
            asked = {name: getattr(steering.config, name) for name in LIVE_OPTIONS} | asked_of[1]
        decision = look._replace(plan=None if plan is state.plan else plan, asked=asked)
        if not before_rollout:
            return decision
        due, limit = self._checkpoint_is_due(plan), self._limit_reached(plan)
        return decision._replace(calls=tuple(pending.calls), checkpoint=due, limit=limit)

    def look(self) -> Decision:
        """Hear new requests. Inside an epoch, only one to stop at once can be acted on."""
        for request, reply in self._inbox.take():
            self._hear(request, reply)
        (then, before), now, steps = self._last_look, time.monotonic(), self._state.grad_steps
        if steps > before and now > then:
            self._steps_between_looks = 1 + int(
                _SECONDS_BETWEEN_LOOKS * (steps - before) / (now - then)
            )
        self._last_look = now, steps
        return Decision(
            abandon=self._abandon,
            steps_between_looks=self._steps_between_looks,
            sound_boundary=self.sound_boundary,
        )

    def checkpointed(self, answer: dict[str, Any]) -> None:
        self._checkpointed, self.wants_checkpoint = time.monotonic(), False
        while self._awaiting_checkpoint:
            self._awaiting_checkpoint.pop()(answer)

    def ended(self, status: str) -> None:
        self.steering.refuse_waiting("The run ended before the change could take hold.")
        while self._awaiting_stop:
            self._awaiting_stop.pop()({"status": status, "epoch": self._state.epoch})

    def _hear(self, request: dict[str, Any], reply: Reply) -> None:
        command, values = request.get("command"), request.get("values")
        if command == "stop" and request.get("now") and not self.has_snapshots:
            reply({"refused": "It takes no snapshots, so it must finish the iteration."})
        elif command == "stop":
            self._abandon = self.has_snapshots and bool(request.get("now") or self.stop)
            self.stop = _CONTROL
            self._awaiting_stop.append(reply)
        elif command == "checkpoint":
            self.wants_checkpoint = True
            self._awaiting_checkpoint.append(reply)
        elif command == "set" and isinstance(values, dict):
            try:
                answer = partial(self._answer, reply)
                self.steering.ask(Request(read_live_values(values), "control", answer))
            except UsageError as error:
                reply({"refused": str(error)})
        else:
            reply({"refused": "The request could not be read. Use the control command."})

    def _answer(self, reply: Reply, answer: dict[str, Any]) -> None:
        self._publish()  # first, so that `status` never lags behind an answer
        reply(answer)

    def _publish(self) -> None:
        if self.steering.plan is not self._published:
            self._published = self.steering.plan
            self._inbox.publish(vars(self._published))

    def _checkpoint_is_due(self, plan: Plan) -> bool:
        config, state = self._config, self._state
        self.wants_checkpoint |= self._folder.lacks_checkpoint()
        if self.wants_checkpoint or 0 < state.iteration == self._first_iteration:
            return self.wants_checkpoint
        minutes = (time.monotonic() - self._checkpointed) / 60
        if plan.max_grad_steps and not self.has_snapshots:  # it may end inside the next iteration
            steps_ahead = most_steps_ahead(plan, config, state.metrics.get("num_env_steps", 0))
            # Each agent, which has a column of its own, may bring as many rows and steps again.
            steps_ahead *= max(1, sum(c.startswith("episode_return/") for c in state.metrics))
            if state.grad_steps + steps_ahead > plan.max_grad_steps:
                return True
        is_time = minutes >= (config.checkpoint_minutes or float("inf"))
        return is_time or state.passed_multiple_of(config.checkpoint_every)

    def _limit_reached(self, plan: Plan) -> str | None:
        state, mean = self._state, self._state.settled_return
        if plan.steps_to_collect(state.env_steps) == 0:
            return "total_steps"
        if plan.max_grad_steps is not None and state.grad_steps >= plan.max_grad_steps:
            return "max_grad_steps"
        if plan.target_return is not None and mean is not None and mean >= plan.target_return:
            return "target_return"
        if (
            plan.max_minutes is not None
            and time.monotonic() - self._started >= 60 * plan.max_minutes
        ):
            return "max_minutes"
        return None


class Coordinator:
    def __init__(
        self,
        world: World,
        state: RunState,
        pending: PendingRequests,
        console: Console,
        leader: Leader | None,
    ) -> None:
        self._world, self._state, self._pending = world, state, pending
        self._console, self.leader = console, leader
        self._agreed = pending.asked
        self._has_warned = False
        # Why the run is to stop at the end of this iteration. The same on every rank.
        self.stop: str | None = None

    def agree(self, before_rollout: bool) -> Decision:
        """Collective. Rank 0 broadcasts the plan; any rank can add a request to stop."""
        pending, leader = self._pending, self.leader
        decision = leader.decide(pending, before_rollout) if leader else None
        stop = STOP_SIGNALS.received or (leader and leader.stop) or (pending.stop and "stop()")
        asked = {name: value for values in pending.requests for name, value in values.items()}
        requests = [(self._world.rank, asked)] if asked or leader else []
        warnings = self._console.take_warnings()
        own: Any = tuple(decision or ()), stop, pending.left, requests, warnings
        decided, stop, left, requests, warnings = self._world.reduce(own, _merged)

        decision = Decision(*decided)
        self._state.plan = decision.plan or self._state.plan
        pending.asked = self._agreed = decision.asked or self._agreed
        pending.requests, pending.left = [], left
        if before_rollout:
            pending.calls = []
        self.stop = self.stop or stop or ("leaving fitter()" if left else None)
        if leader and (warnings or requests[1:]):
            self._pass_on(requests, warnings)
        return decision

    def look(self) -> Decision:
        """Collective, inside an epoch."""
        leader = self.leader
        decision = self._world.broadcast(leader.look() if leader else Decision())
        if decision.abandon:
            self.stop = self.stop or _CONTROL
        return decision

    def _pass_on(self, requests: Any, warnings: Any) -> None:
        for warning in warnings:
            self._console.warn(warning)
        for rank, values in requests:
            for name, value in values.items():
                if value != requests[0][1].get(name, self._agreed[name]) and not self._has_warned:
                    self._has_warned = True
                    self._console.warn(
                        f"Rank {rank} asked for {name}={value}, and rank 0 did not. Only rank 0's "
                        "requests count: make the same one on every rank, or on rank 0 alone."
                    )


def _merged(ranks: list[Any]) -> Any:
    """What consecutive ranks bring to a boundary, with nothing said twice."""
    decisions, stops, leavers, requests, warnings = zip(*ranks, strict=True)
    distinct = [next(alike) for _, alike in groupby(chain(*requests), itemgetter(1))]
    stop = next(filter(None, stops), None)
    return decisions[0], stop, any(leavers), distinct, list(dict.fromkeys(chain(*warnings)))
