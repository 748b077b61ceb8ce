"""The gate for the code that a stored file names. It runs only on this user's say.

A file can claim anything, and one that was downloaded belongs to whoever unpacked it. So a run
notes its code in the user's private folder, and a stored name passes if it is there.
"""

import hashlib
import importlib.util
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from ppo_mpi.base.files import CONFIG, PROVENANCE, holds_run, read_rows
from ppo_mpi.base.private import can_remember, recall, remember, user_id
from ppo_mpi.config.naming import import_named_module, is_installed, is_placeholder
from ppo_mpi.config.options import OPTIONS
from ppo_mpi.errors import UsageError

Options = Mapping[str, Any]
_NOTED = {"allowed": True}
_NAMING_CODE = [name for name, option in OPTIONS.items() if option.kind.startswith("callable")]
_HARMLESS_CLASSES = ("gymnasium.", "pettingzoo.", "supersuit.", "torch.optim.")


class _Code(NamedTuple):
    option: str
    value: Any
    # What else decides what it does.
    arguments: Any = None


def note_as_own(options: Options, run: Path, files: Iterable[Path] = ()) -> None:
    """For the plain options that this user trains with, and the `files` of code that it stores."""
    for code in _code_in(options, files):
        # Some file systems show a user's files as another's.
        for owners in [], _other_owners(run, run / CONFIG):
            remember([user_id(), owners, code], _NOTED)


def code_of_models(run: Path) -> list[Path]:
    """The files that decide what trust_remote_code runs for a text run's own models."""
    return sorted([*run.glob("*model/**/*.py"), *run.glob("*model/**/*config.json")])


@dataclass(frozen=True)
class Origin:
    """Where stored options come from. `user` and `is_noted` are the file's own word, and so can
    only make the gate stricter than it is for a file that says nothing.
    """

    place: Path
    other_owners: list[int]
    user: str
    # False if its version took no notes, or its job could not.
    is_noted: bool
    # Whether this user has said to run its code.
    trust: bool

    @classmethod
    def of(cls, path: Path, trust: bool, is_noted: bool = False) -> "Origin":
        """`path` is a run folder or a file."""
        run = next((folder for folder in (path, path.parent) if holds_run(folder)), path)
        jobs = [row for row, _ in read_rows(run / PROVENANCE) if "user" in row]
        own = [job for job in jobs if job["user"] == user_id()]
        job = (own or jobs or [{"user": user_id(), "noted": is_noted}])[-1]
        owners = _other_owners(path, run, run / CONFIG)
        return cls(run, owners, job["user"], job.get("noted", True), trust)

    def check(
        self,
        options: Options,
        given: Collection[str] = (),
        edited: Collection[str] = (),
        files: Iterable[Path] = (),
    ) -> None:
        """Refuse the code in these plain options, unless this user ran it or allows it.

        The user has `given` some of them just now, and may have `edited` others in the file.
        """
        if options.get("eval_env"):  # whoever names it answers for its arguments, as with env
            given, edited = (
                [*names, *["eval_env_kwargs"] * ("eval_env" in names)] for names in (given, edited)
            )
        unknown = [
            code
            for code in _code_in(options, files)
            if code.option not in given and not recall([self.user, self.other_owners, code])
        ]
        if self.trust:
            for code in unknown:
                remember([self.user, self.other_owners, code], _NOTED)
        elif refused := [c for c in unknown if not self._may_be_own(c, c.option in edited)]:
            names = (
                f"{code.option}={code.value!r}"
                + (f" with {code.arguments!r}" if isinstance(code.arguments, dict) else "")
                for code in refused
            )
            raise UsageError(
                f"{self.place} would run code that you have not run or allowed on this account: "
                f"{', '.join(dict.fromkeys(names))}. Read that code. To allow it from now on, pass "
                "--trust."
            )

    def _may_be_own(self, code: _Code, is_edited: bool) -> bool:
        """With no note to go by: whether the code is this user's, and did not come with the run."""
        if self.other_owners or self.user != user_id() or code.option == "trust_remote_code":
            return False
        if self.is_noted and not is_edited and can_remember():
            return False
        name, _, arguments = code.value.partition("(")
        module, _, path = name.strip().partition(":")
        if not path:  # a built-in tracker
            return ":" not in name
        if _is_of_python(module) or (module not in sys.modules and self._holds(module)):
            return False
        found = import_named_module(name.strip(), code.option)
        if not hasattr(found, path.partition(".")[0]):  # an id that the module registers
            return True
        found = reduce(lambda owner, part: getattr(owner, part, None), path.split("."), found)
        return _is_harmless(getattr(found, "func", found), bool(arguments or code.arguments))

    def _holds(self, module: str) -> bool:
        """Whether the module's package lies in the run's folder, or the run in the package's."""
        package = module.partition(".")[0]
        spec = importlib.util.find_spec(package) if package.isidentifier() else None
        homes = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
        return any(
            home.is_relative_to(run) or run.is_relative_to(home)
            for home in (Path(os.path.abspath(home)) for home in homes)
            for run in (Path(os.path.abspath(self.place)), self.place.resolve())
        )


def _code_in(options: Options, files: Iterable[Path]) -> Iterator[_Code]:
    for option in _NAMING_CODE:
        values = options.get(option)
        for value in values if isinstance(values, (list, tuple)) else [values]:
            if not isinstance(value, str) or is_placeholder(value):
                continue
            if ":" in value or option == "sinks":
                kwargs = options.get("env_kwargs") if option == "env" else None
                yield _Code(option, value, kwargs or None)
    # A resume may give these alone, and without eval_env they go to env.
    taker = str(options.get("eval_env") or options.get("env"))
    if options.get("eval_env_kwargs") and ":" in taker and not is_placeholder(taker):
        yield _Code("eval_env_kwargs", taker, options["eval_env_kwargs"])
    for name in dict.fromkeys(name for name, _ in options.get("calls", ())):
        yield _Code("call_envs", name)
    if options.get("trust_remote_code"):
        yield _Code("trust_remote_code", True, [options.get("lm"), options.get("reward")])
        for file in files:
            yield _Code("trust_remote_code", True, hashlib.sha256(file.read_bytes()).hexdigest())


def _other_owners(*paths: Path) -> list[int]:
    return sorted({path.stat().st_uid for path in paths if path.exists()} - {os.getuid()})


def _is_of_python(module: str) -> bool:
    parts = module.split(".")
    return parts[0] in {*sys.stdlib_module_names, "ppo_mpi"} or "__main__" in parts


def _is_harmless(function: Any, has_arguments: bool) -> bool:
    """With a file's arguments, a library's function may do anything: torch.load runs a pickle."""
    module = getattr(function, "__module__", None) or "builtins"
    if _is_of_python(module):
        return False
    if not (has_arguments and is_installed(module)):
        return True
    if isinstance(function, type):
        return any(kind.__module__.startswith(_HARMLESS_CLASSES) for kind in function.__mro__)
    is_game = getattr(function, "__name__", "") in ("env", "parallel_env", "par_fn", "raw_env")
    return is_game or module.split(".")[0] == "supersuit"
