"""The user's wrappers, checked before any environment is made."""

import inspect
from collections.abc import Callable
from typing import Any

from ppo_mpi.config import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.options.naming import load_named, name_of


def load_wrappers(config: Config) -> list[Callable[..., Any]]:
    wrappers = [load_named(wrapper, "wrappers") for wrapper in config.wrappers]
    for wrapper in wrappers:
        try:
            inspect.signature(wrapper).bind("env")
        except TypeError as error:
            raise UsageError(
                f"The wrapper {name_of(wrapper)} must take an environment alone: {error}. "
                "Name a function of the environment that supplies any other arguments."
            ) from None
    return wrappers
