"""What a rank's own Python code has asked for since the last boundary."""

from dataclasses import dataclass, field
from typing import Any

from ppo_mpi.config import OPTIONS
from ppo_mpi.envs.group import Call
from ppo_mpi.errors import UsageError
from ppo_mpi.metrics.columns import EPOCH_COLUMNS, METRIC_COLUMNS
from ppo_mpi.options.values import read_live_values
from ppo_mpi.storage.encoding import Unstorable, storable_copy


@dataclass
class PendingRequests:
    # The value last asked for of each live option: rank 0's view, under this rank's new requests.
    asked: dict[str, Any]
    # Options that a schedule moves. Asking for the present value holds one there.
    scheduled: set[str] = field(default_factory=set)
    requests: list[dict[str, Any]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    logged: dict[str, Any] = field(default_factory=dict)
    stop: bool = False
    # This rank's caller has left `fitter()`, or another rank's has.
    left: bool = False
    # The names of a CompiledEnv's params. Where an option has the same name, the option is meant.
    env_params: tuple[str, ...] = ()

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
