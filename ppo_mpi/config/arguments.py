"""Arguments after a name, as in module:function(eps=0.1): to read, write and vary them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ppo_mpi.base.secrets import STAND_IN
from ppo_mpi.config.literals import split_call
from ppo_mpi.config.naming import is_placeholder, name_of
from ppo_mpi.config.options import HOOKS, Named
from ppo_mpi.errors import UsageError

# The options that take arguments, each with what the trainer passes before those.
CALLED_WITH: dict[str, tuple[str, ...]] = {
    **{hook: ("batch", "outputs") if "loss" in hook else ("rollout",) for hook in HOOKS},
    "model": ("observation_space", "action_space"),
    "distribution": ("size",),
    "optimizer": ("named_parameters",),
    "opponent": ("observation", "mask"),
    "reward": (),  # it asks for what it needs by name
}
# The options that hold nothing but arguments.
TABLES = ("env_kwargs", "eval_env_kwargs")
# A classifier's folder may have brackets too.
_CALL = re.compile(r"(?s)([^\s(]+:[\w.]+\s*\(.*?)(?:(?<=\))\s*\.(\w+))?")
# Of the hooks that a run has built from a class: the name that each was built from.
PARTIALS: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


class Call(NamedTuple):
    name: str
    by_place: list[Any]
    keywords: dict[str, Any]
    # Of the object that a class gives.
    method: str | None = None

    @classmethod
    def read(cls, named: Named, option: str) -> "Call | None":
        """None for anything but a name with brackets."""
        if not (found := isinstance(named, str) and _CALL.fullmatch(named)):
            return None
        name, by_place, keywords = split_call(found[1], option)
        return cls(str(name), by_place, dict(sorted(keywords.items())), found[2])

    def __str__(self) -> str:
        """The one spelling of equal calls."""
        keywords = (f"{key}={_written(value)}" for key, value in sorted(self.keywords.items()))
        listed = ", ".join([*map(_written, self.by_place), *keywords])
        return f"{self.name}({listed})" + (f".{self.method}" if self.method else "")


def stored_name(named: Any) -> str:
    """As `name_of`, with the arguments of a name or of a partial, in their one spelling."""
    if isinstance(named, partial):
        return PARTIALS.get(named) or _name_of_partial(named)
    name = name_of(named)
    # A secret is put away under the very text that it was taken from.
    return name if STAND_IN.search(name) else str(_call_in(name) or name)


def spread(options: Mapping[str, Any]) -> dict[str, Any]:
    """Plain options, with each keyword argument apart, under a name such as policy_loss.eps."""
    flat: dict[str, Any] = {}
    for option, value in options.items():
        if option in TABLES:
            flat |= {f"{option}.{key}": item for key, item in value.items()}
        elif option in CALLED_WITH:
            flat |= dict(_spread_calls(option, value if isinstance(value, tuple) else (value,)))
        else:
            flat[option] = value
    return flat


def with_argument(option: str, value: Any, key: str, argument: Any) -> Any:
    """The option's value, with this keyword. Of several rewards, those get it that have it."""
    if option in TABLES:
        return value | {key: argument}
    if isinstance(value, tuple):
        if f"{option}.{key}" not in spread({option: value}):
            raise UsageError(
                f"{option}.{key} may mean any of {len(value)} rewards. "
                f"Mark the one to vary, as in 'module:name({key}=1)'."
            )
        return tuple(
            with_argument(option, one, key, argument)
            if f"{option}.{key}" in spread({option: one})
            else one
            for one in value
        )
    if ":" not in (value or ""):
        raise UsageError(
            f"{option}.{key} is an argument of your own {option}, and this one is {value}. "
            f"Name yours, with --{option.replace('_', '-')} module:name."
        )
    call = Call.read(value, option) or Call(value, [], {})
    return str(call._replace(keywords=call.keywords | {key: argument}))


def _spread_calls(option: str, names: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    bare, found = [], dict[str, list[Any]]()
    for name in names:
        if call := _call_in(name):
            name = str(call._replace(keywords={})).replace("()", "")
            for key, value in call.keywords.items():
                found.setdefault(f"{option}.{key}", []).append(value)
        bare.append(name)
    for column, values in ({option: bare} | found).items():
        yield column, tuple(values) if len(values) > 1 else values[0]


def _call_in(name: Any) -> Call | None:
    with suppress(UsageError):  # it is refused where it is loaded
        return Call.read(name, "")
    return None


def _name_of_partial(function: partial[Any]) -> str:
    name = name_of(function.func)
    if type(function) is partial and not (function.args or is_placeholder(name)):
        with suppress(TypeError, RecursionError):
            hash(tuple(function.keywords.values()))  # a list or dict may change, and no name would
            if _call_in(text := str(Call(name, [], function.keywords))):
                return text
    return name_of(function)


def _written(value: Any) -> str:
    """As `repr`, but equal in every process. Raises TypeError for what is no literal."""
    kind = type(value)
    if kind is dict:
        return f"{{{', '.join(f'{_written(k)}: {_written(v)}' for k, v in value.items())}}}"
    if kind is set:
        return f"{{{', '.join(sorted(map(_written, value)))}}}" if value else "set()"
    if kind in (list, tuple):
        items = ", ".join(map(_written, value))
        return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
    if kind.__module__ == "numpy" and kind.__name__ in ("float64", "int64"):
        return repr(value.item())
    if value is None or kind in (bool, int, float, complex, str, bytes):
        return repr(value)
    if value is ...:
        return "..."
    raise TypeError(kind)
