"""Notice an edit to the torch code that the kernels restate, which they would otherwise ignore."""

import hashlib
import re
import sys
from pathlib import Path
from types import FunctionType

# Each module's digest when the kernels were last made to equal it. If you change both sides alike,
# put the new digest here: `python -m ppo_mpi.backends.reference` prints them.
RESTATED = {
    "backends.objective": "efe3ad54423f",
    "functional.losses": "f506ea27fe38",
    "models.distribution": "bd9ec5aa5b88",
    "models.actor_critic": "6b6bc3013917",
    "models.encoders": "3dd5e36cd7ed",
    "models.recurrent": "1605b29c4b39",
    "models.continuous": "82f97aa4a3e0",
}
_OWN_HOMES = ("ppo_mpi", "torch", "builtins", "types", "typing", "collections")


def edited_file() -> str | None:
    """The first of those files that was edited, or had a callable replaced in this process."""
    for name, digest in RESTATED.items():
        if digest_of(name) not in (digest, None) or _is_patched(f"ppo_mpi.{name}"):
            return f"{name.replace('.', '/')}.py"
    return None


def digest_of(name: str) -> str | None:
    """Of the code alone, without blank lines and comment lines. None where there is no source."""
    path = Path(__file__).parents[1].joinpath(*name.split(".")).with_suffix(".py")
    if not path.exists():
        return None
    lines = (line.rstrip() for line in path.read_text(encoding="utf-8").splitlines())
    code = "\n".join(line for line in lines if not re.match(r"\s*(#|$)", line))
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def _is_patched(name: str) -> bool:
    members = list(vars(sys.modules[name]).values()) if name in sys.modules else []
    own_classes = [m for m in members if isinstance(m, type) and m.__module__ == name]
    members += [method for kind in own_classes for method in vars(kind).values()]
    homes = (
        member.__globals__.get("__name__", "")
        if isinstance(member, FunctionType)
        else type(member).__module__
        for member in members
        if callable(member) and not isinstance(member, type)
    )
    return any(home.partition(".")[0] not in _OWN_HOMES for home in homes)


if __name__ == "__main__":
    for module in RESTATED:
        print(f'    "{module}": "{digest_of(module)}",')
