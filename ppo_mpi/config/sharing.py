"""Options as a run stores them, with a stand-in for each secret; and back, for the run's owner."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ppo_mpi.base.messages import log
from ppo_mpi.base.private import label_of, private_folder, recall, remember
from ppo_mpi.base.secrets import STAND_IN, hidden, notice
from ppo_mpi.base.trees import tree_map
from ppo_mpi.config.options import OPTIONS
from ppo_mpi.config.values import flag_of
from ppo_mpi.errors import UsageError

Options = Mapping[str, Any]
_FREE_TEXT = ("table", "callable", "callables", "text", "path")
_MAY_HOLD_SECRETS = {"call_envs", *(n for n, o in OPTIONS.items() if o.kind in _FREE_TEXT)}


def shareable(options: Options) -> dict[str, Any]:
    """Of plain options. Their secrets go to this user's private folder."""
    free = {name: value for name, value in options.items() if name in _MAY_HOLD_SECRETS}
    notice(free)
    return {**options, **{name: _put_away(name, value) for name, value in free.items()}}


def revealed(options: Options) -> dict[str, Any]:
    """With the secrets that this user put away.

    Each comes back only into the very value that it was taken from, so a file that borrows a
    stand-in cannot have the secret sent to another address.
    """
    found = {name: _filled(options[name], recall([name, options[name]])) for name in _gaps(options)}
    return {**options, **found}


def check_secrets(options: Options) -> None:
    """Before options are put to use."""
    notice({name: value for name, value in options.items() if name in _MAY_HOLD_SECRETS})
    for name in _gaps(options):
        remedy = (
            f"Give it with your own, by {flag_of(name)}" if name in OPTIONS else "Pass --no-calls"
        )
        raise UsageError(
            f"{name} has a secret that was kept out of the run's files, and this account does not "
            f"hold it: {options[name]!r}. {remedy}."
        )


def with_other_secrets(stored: Options, given: Options) -> dict[str, Any]:
    """Those of `given` that differ from the stored ones in nothing but their secrets."""

    def fits(name: str) -> bool:
        then, now = (json.dumps(side[name], sort_keys=True) for side in (stored, given))
        parts = map(re.escape, re.split(f'"?{STAND_IN.pattern}"?', then))
        return bool(re.fullmatch(r'"?(?:\\.|[^"\\])+"?'.join(parts), now))

    return {name: given[name] for name in _gaps(stored) if name in given and fits(name)}


def _gaps(options: Options) -> list[str]:
    return [name for name, value in options.items() if STAND_IN.search(repr(value))]


def _put_away(name: str, value: Any) -> Any:
    secrets: dict[str, Any] = {}

    def cover(secret: Any) -> str:
        secrets[stand_in := f"<secret-{label_of(secret)}>"] = secret
        return stand_in

    shown = hidden(value, cover)
    if secrets and not remember([name, shown], secrets):
        log.warning(
            f"{private_folder()} cannot be written, so the secret in {name} is stored nowhere. "
            "Give it again to resume or evaluate this run, or set XDG_STATE_HOME."
        )
    return shown


def _filled(value: Any, secrets: dict[str, Any]) -> Any:
    def fill(text: str) -> Any:
        return secrets.get(text) or STAND_IN.sub(lambda it: str(secrets.get(it[0], it[0])), text)

    return tree_map(lambda leaf: fill(leaf) if isinstance(leaf, str) else leaf, value)
