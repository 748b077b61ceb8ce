"""Load what an option names, with the arguments that follow the name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ppo_mpi.base.streams import borrowed_global_generators, derived_seed
from ppo_mpi.config.arguments import CALLED_WITH, PARTIALS, Call, stored_name
from ppo_mpi.config.naming import check_signature, is_placeholder, load_named
from ppo_mpi.config.options import HOOKS, Config, Named
from ppo_mpi.errors import UsageError, did_you_mean

# A class that these name is called with its arguments alone, and its object does the work.
_TAKE_OBJECTS = (*HOOKS, "reward", "opponent")


class _Following(partial[Any]):
    """It passes `by_place` after the caller's arguments, as a wrapper gets its own."""

    by_place: list[Any]

    def __call__(self, /, *first: Any, **more: Any) -> Any:
        return super().__call__(*first, *self.by_place, **more)


class _Parts(NamedTuple):
    function: Callable[..., Any]
    call: Call | None
    makes_object: bool


def load_bound(
    named: Named, option: str, seed: int = 0, made: dict[Any, Any] | None = None
) -> Callable[..., Any]:
    """A callable that takes `CALLED_WITH[option]` alone. One that cannot is refused.

    A class of `_TAKE_OBJECTS` gives an object, built from `seed`. Equal calls share it by `made`.
    """
    function, call, makes_object = checked_parts(named, option)
    if callable(named) and not makes_object:  # no copy, since a partial's keywords may change
        return named
    if call is None:
        return function
    if not makes_object:
        bound = _Following(function, **call.keywords)
        bound.by_place = call.by_place
        return bound
    made, name = {} if made is None else made, stored_name(named)
    key = named if is_placeholder(name) else name.rpartition(")")[0]
    if key not in made:
        with borrowed_global_generators(derived_seed(seed, f"object of {option}")):
            made[key] = function(*call.by_place, **call.keywords)
    if not callable(found := getattr(made[key], call.method, None) if call.method else made[key]):
        hint = did_you_mean(call.method or "", dir(made[key]))
        raise UsageError(
            f"{option}={name}: the object has no method {call.method or '__call__'}.{hint} "
            "Name one after the arguments, as in 'module:Class(scale=2).method'."
        )
    if CALLED_WITH[option]:
        check_signature(found, option, *CALLED_WITH[option], name=name)
    return found


def with_hooks_built(config: Config) -> Config:
    """For one run: every part that loads a hook from this config then gets the same object."""
    made: dict[Any, Any] = {}
    built: dict[str, Any] = {}
    for option in HOOKS:
        if (named := getattr(config, option)) is not None and _parts(named, option).makes_object:
            built[option] = partial(load_bound(named, option, config.seed, made))
            PARTIALS[built[option]] = stored_name(named)
    return replace(config, **built)


def checked_parts(named: Named, option: str) -> _Parts:
    """It imports the name, and refuses arguments that do not fit. It builds nothing."""
    function, call, makes_object = parts = _parts(named, option)
    name, first = stored_name(named), () if makes_object else CALLED_WITH[option]
    if option in (*HOOKS, "opponent") and isinstance(function, type) and not makes_object:
        raise UsageError(
            f"{option} is the class {function.__name__}. Pass an instance of it, or write "
            f"'module:{function.__name__}()' with any arguments."
        )
    if call and call.method and not makes_object:
        raise UsageError(
            f"{option}={name} has .{call.method} after its arguments, which only the class of a "
            "hook, a reward or an opponent can. Leave that out."
        )
    asks_by_name = not (first or makes_object)
    if call and call.by_place and asks_by_name:
        raise UsageError(f"{option}={name} has an argument with no name. Write it as name=value.")
    by_place, keywords = (call.by_place, call.keywords) if call else ((), {})
    check_signature(
        function,
        option,
        *first,
        name=name,
        by_place=by_place,
        keywords=keywords,
        gets_more=asks_by_name,
    )
    return parts


def _parts(named: Named, option: str) -> _Parts:
    if type(named) is partial and not named.args:
        function, call = named.func, Call("", [], named.keywords)
    elif found := Call.read(named, option):
        function, call = load_named(found.name, option), found
    else:
        return _Parts(load_named(named, option), None, False)
    return _Parts(function, call, isinstance(function, type) and option in _TAKE_OBJECTS)
