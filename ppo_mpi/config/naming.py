"""Users' callables: to "module:attribute" and back, their signatures, and the names they log."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from ppo_mpi.base.secrets import notice
from ppo_mpi.config.options import Named
from ppo_mpi.errors import UsageError, did_you_mean, missing_extra

_UNNAMED = "<python "
# The trainer logs these, so a user's own figures may not take their names.
EPOCH_COLUMNS = frozenset(
    "epoch iteration phase batch_size minibatches samples lr grad_norm kl_stop loss_policy "  # noqa: SIM905
    "loss_value entropy approx_kl clip_fraction loss_auxiliary loss_clone loss_reference".split()
)
METRIC_COLUMNS = frozenset(
    "iteration epoch env_steps grad_steps skipped_steps episodes episode_return episode_length "  # noqa: SIM905
    "eval_return batch_size num_envs rollout_steps lr noise_scale seconds steps_per_second "
    "time_env time_act time_learn time_wait env_restarts".split()
)


def name_of(thing: Any) -> str:
    """The name that imports `thing`, or a placeholder if there is none."""
    if isinstance(thing, str):
        return thing
    module, path = getattr(thing, "__module__", None), getattr(thing, "__qualname__", None)
    if module and path and module != "__main__":
        try:
            if load_named(f"{module}:{path}", "") is thing:
                return f"{module}:{path}"
        except UsageError:
            pass
    return f"{_UNNAMED}{path or type(thing).__name__}>"


def is_placeholder(name: Any) -> bool:
    return isinstance(name, str) and name.startswith(_UNNAMED)


def is_installed(module: str) -> bool:
    """Whether a loaded module is Python's or a library's, and so not the user's own code."""
    folders = Path(getattr(sys.modules.get(module), "__file__", None) or "").parts
    is_packaged = module != "__main__" and bool({"site-packages", "dist-packages"} & {*folders})
    return is_packaged or module.partition(".")[0] in {*sys.stdlib_module_names, "ppo_mpi"}


def import_named_module(name: str, option: str) -> Any:
    """The module part of "module:attribute"."""
    module = name.partition(":")[0]
    if not all(part.isidentifier() for part in module.split(".")):
        raise UsageError(f"{option}={name!r} must look like module:name, with no file path.")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name in ("pettingzoo", "mpe2"):
            raise missing_extra(f"{option}={name!r}", "multiagent") from None
        raise UsageError(
            f"{option}={name!r} cannot be imported: {error}. "
            "Run from the folder that holds the module, install it, or set PYTHONPATH."
        ) from None


def load_named(name: Named, option: str) -> Callable[..., Any]:
    """The callable that an option names."""
    if not isinstance(name, str):
        return name
    if is_placeholder(name):
        raise UsageError(
            f"This run's {option} is {name}, which cannot be imported by name. "
            f"Pass it again from Python, as {option}=..."
        )
    if ":" not in name:
        raise UsageError(f"{option}={name!r} must look like module:name.")
    module, path = import_named_module(name, option), name.partition(":")[2]
    try:
        found = reduce(getattr, path.split("."), module)
    except AttributeError:
        hint = did_you_mean(path, dir(module)) or " Check the name."
        raise UsageError(f"{option}={name!r}: the module has no {path!r}.{hint}") from None
    if not callable(found):
        raise UsageError(f"{option}={name!r} is not callable. Name a function or a class.")
    return found


def check_signature(
    function: Callable[..., Any],
    option: str,
    *parameters: str,
    name: str = "",
    by_place: Sequence[Any] = (),
    keywords: Mapping[str, Any] = {},
    gets_more: bool = False,
) -> None:
    """Refuse a callable that cannot take these positional arguments, and then the user's own."""
    # A torch module takes anything, and passes it on to `forward`.
    called = function if isinstance(function, type) else getattr(function, "forward", function)
    try:
        signature = inspect.signature(called)
    except ValueError:  # some built-in callables have none
        return
    try:
        bind = signature.bind_partial if gets_more else signature.bind
        bound = bind(*[None] * len(parameters), *by_place, **keywords)
    except TypeError as error:
        wanted = ", ".join([*parameters, *["…"] * (len(by_place) + gets_more), *keywords])
        own = signature.parameters
        hint = "".join(did_you_mean(key, own) for key in keywords if key not in own)
        raise UsageError(
            f"{option}={name or name_of(function)} is called with ({wanted}), but takes "
            f"({', '.join(own)}): {error}.{hint}"
            + " Its own arguments follow its name, as in 'module:name(eps=0.1)'."
            * bool(name)
        ) from None
    if by_place:  # only here does a secret that is given by position get its name
        notice(bound.arguments)


def check_term_names(option: str, names: Iterable[object], also_taken: Iterable[str] = ()) -> None:
    taken = (
        EPOCH_COLUMNS if "loss" in option else METRIC_COLUMNS | {"explained_variance", *also_taken}
    )
    for name in names:
        if name in taken or not isinstance(name, str):
            raise UsageError(f"{option} cannot name a term {name!r}. Choose another name.")
