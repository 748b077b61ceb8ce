"""The user's wrappers and their arguments, checked before any environment is made."""

import ast
import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

from ppo_mpi.config.naming import is_placeholder, load_named, name_of
from ppo_mpi.config.options import Config, Named
from ppo_mpi.errors import UsageError

_EXAMPLE = "'gymnasium.wrappers:TimeLimit(max_episode_steps=200)'"


class Wrapper(NamedTuple):
    function: Callable[..., Any]
    # What follows the environment in the call.
    arguments: list[Any]
    keywords: dict[str, Any]

    def __call__(self, env: Any) -> Any:
        # Copied, so that no two environments share a list that one of them changes.
        return self.function(env, *deepcopy(self.arguments), **deepcopy(self.keywords))

    def __str__(self) -> str:
        return name_of(self.function)


def load_wrappers(config: Config) -> list[Wrapper]:
    wrappers = [_load(wrapper) for wrapper in config.wrappers]
    for wrapper in wrappers:
        try:
            inspect.signature(wrapper.function).bind("env", *wrapper.arguments, **wrapper.keywords)
        except TypeError as error:
            given = "these arguments" if wrapper.arguments or wrapper.keywords else "it alone"
            raise UsageError(
                f"The wrapper {wrapper} cannot be called on an environment with {given}: {error}. "
                f"Write its arguments after its name, as in {_EXAMPLE}."
            ) from None
    return wrappers


def _load(wrapper: Named) -> Wrapper:
    if not isinstance(wrapper, str) or is_placeholder(wrapper) or "(" not in wrapper:
        return Wrapper(load_named(wrapper, "wrappers"), [], {})
    name, _, rest = wrapper.partition("(")
    try:
        arguments, keywords = _literals(f"f({rest}")
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise UsageError(
            f"wrappers: the arguments in {wrapper!r} cannot be read. They must be Python literals "
            f"(numbers, quoted text, lists, tuples, dicts, True, False, None), as in {_EXAMPLE}."
        ) from None
    return Wrapper(load_named(name.strip(), "wrappers"), arguments, keywords)


def _literals(call_text: str) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of a call. They are parsed, never evaluated."""
    call = ast.parse(call_text, mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise ValueError("not one call")
    keywords = {item.arg: ast.literal_eval(item.value) for item in call.keywords if item.arg}
    if len(keywords) != len(call.keywords):
        raise ValueError("a keyword is repeated or unpacked")
    return [ast.literal_eval(item) for item in call.args], keywords
