"""One decision, everywhere: at each boundary rank 0 hears every source, and all ranks agree."""

import time
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple

from ppo_mpi.base.encoding import Unstorable, storable_copy
from ppo_mpi.base.messages import Console, log
from ppo_mpi.config.naming import EPOCH_COLUMNS, METRIC_COLUMNS
from ppo_mpi.config.options import LIVE_OPTIONS, OPTIONS, Config
from ppo_mpi.config.plan import plan_values, steps_to_collect
from ppo_mpi.config.values import read_live_values
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.state import Call, Context
from ppo_mpi.parallel.signals import STOP_SIGNALS
from ppo_mpi.run.changes import Boundary, Changes, Request
from ppo_mpi.run.inbox import Inbox, Reply
from ppo_mpi.run.saving import Due, Saver

_SECONDS_BETWEEN_LOOKS = 0.5
_CONTROL = "the control command"


class Abandoned(Exception):
    """All ranks raise it at the same gradient step, to stop without finishing the iteration."""


@dataclass
class PendingRequests:
    # The value last asked for of each live option: rank 0's view, under this rank's new requests.
    asked: dict[str, Any]
    # Options that a schedule or the recipe moves. Asking for the present value holds one there.
    scheduled: set[str] = field(default_factory=set)
    requests: list[dict[str, Any]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    logged: dict[str, Any] = field(default_factory=dict)
    stop: bool = False
    # This rank's caller has left `fitter()`, or another rank's has.
    left: bool = False
    # The names of a CompiledEnv's params. Where an option has the same name, the option is meant.
    env_params: tuple[str, ...] = ()

    def start_from(self, fitted: dict[str, Any]) -> None:
        """Take up the values that the recipe has settled on, but for those asked for already."""
        unasked = fitted.keys() & self.scheduled
        self.asked = self.asked | {name: fitted[name] for name in unasked}

    def set_params(self, typed: dict[str, Any]) -> None:
        of_env = {k: v for k, v in typed.items() if k in self.env_params and k not in OPTIONS}
        options = read_live_values({k: v for k, v in typed.items() if k not in of_env})
        if of_env:
            self._set_env_params(of_env)
        values = {k: v for k, v in options.items() if v != self.asked[k] or k in self.scheduled}
        self.scheduled -= values.keys()
        if not values:
            return
        self.asked = self.asked | values
        # A later value replaces one that has not been sent yet.
        earlier = [{k: v for k, v in old.items() if k not in values} for old in self.requests]
        self.requests = [*filter(None, earlier), values]

    def _set_env_params(self, values: dict[str, Any]) -> None:
        """A run keeps every call, so requests that wait together become one."""
        match self.calls:
            case [*_, ("set_params", (dict(waiting),))]:
                values = waiting | values
                self.calls.pop()
        self.call_envs("set_params", (values,))

    def call_envs(self, name: str, arguments: tuple[Any, ...]) -> None:
        try:
            self.calls.append((name, storable_copy(arguments)))
        except Unstorable as error:
            raise UsageError(
                f"call_envs({name!r}) must be checkpointed, but has {error}."
            ) from None

    def log(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if name in METRIC_COLUMNS | EPOCH_COLUMNS:
                raise UsageError(f"The trainer logs {name} itself. Choose another name.")
            try:
                value = value.item() if hasattr(value, "item") else value
            except (ValueError, RuntimeError):
                value = [value]
            if not (value is None or isinstance(value, (str, int, float))):
                raise UsageError(f"log({name}=...) takes one number or text. Log its mean.")
            self.logged[name] = value


class Decision(NamedTuple):
    """Rank 0's broadcast."""

    # The plan's values, and the value last asked for of each option; None while they stay.
    plan: dict[str, Any] | None = None
    asked: dict[str, Any] | None = None
    abandon: bool = False
    # How often a long epoch asks again whether to abandon it.
    steps_between_looks: int = 0
    # Only before a rollout: calls for the environments, a checkpoint, and the limit reached.
    calls: tuple[Call, ...] = ()
    checkpoint: Due | None = None
    limit: str | None = None


class Steering:
    """Every rank has one. Rank 0's also `lead`s."""

    def __init__(
        self, context: Context, pending: PendingRequests, console: Console, saver: Saver
    ) -> None:
        self._world, self._state, self._policy = context.world, context.state, context.policy
        self._pending, self._console, self._saver = pending, console, saver
        self._agreed, self._has_warned = pending.asked, False
        self._next_look = 0
        self._awaiting_checkpoint: list[Reply] = []
        self._awaiting_stop: list[Reply] = []
        # Why the run is to stop at the end of this iteration. The same on every rank.
        self.stop: str | None = None

    def lead(self, changes: Changes, inbox: Inbox) -> None:
        self._changes, self._inbox = changes, inbox
        self._abandon, self._started = False, time.monotonic()
        self._last_look, self._steps_between_looks = (0.0, self._state.grad_steps), 16
        # The config and the waiting requests that the ranks last heard of.
        self._sent: tuple[Config, dict[str, Any]] | None = None

    def agree(self, before_rollout: bool) -> Decision:
        """Collective. Rank 0 broadcasts the plan; any rank can add a request to stop."""
        pending, state, leads = self._pending, self._state, self._world.is_root
        decision = self._decide(before_rollout) if leads else ()
        by_control = self._awaiting_stop and _CONTROL
        stop = STOP_SIGNALS.received or by_control or (pending.stop and "stop()")
        asked = {name: value for values in pending.requests for name, value in values.items()}
        requests = [(self._world.rank, asked)] if asked or leads else []
        own: Any = tuple(decision), stop, pending.left, requests, self._console.take_warnings()
        decided, stop, left, requests, warnings = self._world.reduce(own, _merged)

        decision = Decision(*decided)
        state.plan = replace(state.plan, **decision.plan) if decision.plan else state.plan
        pending.asked = self._agreed = decision.asked or self._agreed
        pending.requests, pending.left = [], left
        if before_rollout:
            pending.calls = []
        self.stop = self.stop or stop or ("leaving fitter()" if left else None)
        if leads and (warnings or requests[1:]):
            self._pass_on(requests, warnings)
        return decision if before_rollout else self._go_on(decision)

    def looks_within(self, grad_steps: float) -> bool:
        """Whether an epoch of that many steps is so long that it must call `look`."""
        return self._state.grad_steps + grad_steps > self._next_look

    def steps_until_look(self) -> int:
        return max(1, self._next_look - self._state.grad_steps)

    def look(self) -> None:
        """Collective, after a gradient step. Now and then, ask whether to stop at once."""
        if self._state.grad_steps >= self._next_look:
            self._go_on(
                self._world.broadcast(self._listen() if self._world.is_root else Decision())
            )

    def checkpointed(self, answer: dict[str, Any]) -> None:
        while self._awaiting_checkpoint:
            self._awaiting_checkpoint.pop()(answer)

    def ended(self, status: str) -> None:
        """On rank 0."""
        self._changes.refuse_waiting("The run ended before the change could take hold.")
        while self._awaiting_stop:
            self._awaiting_stop.pop()({"status": status, "epoch": self._state.epoch})

    def _go_on(self, decision: Decision) -> Decision:
        if decision.abandon:
            self.stop = self.stop or _CONTROL
            raise Abandoned
        self._next_look = self._state.grad_steps + decision.steps_between_looks
        return decision

    def _decide(self, before_rollout: bool) -> Decision:
        state, changes = self._state, self._changes
        for values in self._pending.requests:
            changes.ask(Request(values, "python"))
        decision = self._listen()
        at = Boundary(
            state.epoch + 1, state.iteration + before_rollout, state.env_steps, before_rollout
        )
        plan = changes.decide(at, self._policy.noise)
        config, waiting = changes.config, changes.waiting_values()
        if (config, waiting) != self._sent:
            self._sent = config, waiting
            asked = {name: getattr(config, name) for name in LIVE_OPTIONS} | waiting
            decision = decision._replace(plan=plan_values(plan), asked=asked)
        if not before_rollout:
            return decision
        return decision._replace(
            calls=tuple(self._pending.calls),
            checkpoint="kept" if self._awaiting_checkpoint else self._saver.due(plan),
            limit=self._limit_reached(plan),
        )

    def _listen(self) -> Decision:
        """Hear new requests. Inside an epoch, only one to stop at once can be acted on."""
        for request, reply in self._inbox.take():
            self._hear(request, reply)
        (then, before), now, steps = self._last_look, time.monotonic(), self._state.grad_steps
        if steps > before and now > then:
            self._steps_between_looks = 1 + int(
                _SECONDS_BETWEEN_LOOKS * (steps - before) / (now - then)
            )
        self._last_look = now, steps
        return Decision(abandon=self._abandon, steps_between_looks=self._steps_between_looks)

    def _hear(self, request: dict[str, Any], reply: Reply) -> None:
        command, values = request.get("command"), request.get("values")
        saves_often = self._state.plan.snapshots
        if command == "stop" and request.get("now") and not saves_often:
            reply({"refused": "It has --no-snapshots, so it must finish the iteration."})
        elif command == "stop":
            self._abandon = saves_often and bool(request.get("now") or self._awaiting_stop)
            self._awaiting_stop.append(reply)
        elif command == "checkpoint":
            self._awaiting_checkpoint.append(reply)
        elif command == "set" and isinstance(values, dict):
            try:
                self._changes.ask(Request(read_live_values(values), "control", reply))
            except UsageError as error:
                reply({"refused": str(error)})
        else:
            reply({"refused": "The request could not be read. Use the control command."})

    def _limit_reached(self, plan: Config) -> str | None:
        state, mean = self._state, self._state.settled_return
        if steps_to_collect(plan, state.env_steps) == 0:
            return "total_steps"
        if plan.max_grad_steps is not None and state.grad_steps >= plan.max_grad_steps:
            return "max_grad_steps"
        if plan.target_return is not None and mean is not None and mean >= plan.target_return:
            return "target_return"
        minutes = (time.monotonic() - self._started) / 60
        if plan.max_minutes is not None and minutes >= plan.max_minutes:
            return "max_minutes"
        return None

    def _pass_on(self, requests: Any, warnings: Any) -> None:
        for warning in warnings:
            log.warning(warning)
        for rank, values in requests:
            for name, value in values.items():
                if value != requests[0][1].get(name, self._agreed[name]) and not self._has_warned:
                    self._has_warned = True
                    log.warning(
                        f"Rank {rank} asked for {name}={value}, and rank 0 did not. Only rank 0's "
                        "requests count: make the same one on every rank, or on rank 0 alone."
                    )


def _merged(ranks: list[Any]) -> Any:
    """What consecutive ranks bring to a boundary, with nothing said twice."""
    decisions, stops, leavers, requests, warnings = zip(*ranks, strict=True)
    distinct = [next(alike) for _, alike in groupby(chain(*requests), itemgetter(1))]
    stop = next(filter(None, stops), None)
    return decisions[0], stop, any(leavers), distinct, list(dict.fromkeys(chain(*warnings)))
