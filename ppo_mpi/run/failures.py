"""Name where a job failed, and tell how to meet the failure again."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ppo_mpi.base.bundles import write_bundle
from ppo_mpi.base.encoding import Arrays, encode
from ppo_mpi.base.files import FAILED_EPISODE
from ppo_mpi.base.secrets import hidden
from ppo_mpi.config.files import storable
from ppo_mpi.config.naming import is_placeholder
from ppo_mpi.config.options import OPTIONS, Config
from ppo_mpi.config.plan import for_evaluation
from ppo_mpi.config.sharing import shareable

# Set to a run folder, it makes a script's Trainer resume that run in a temporary copy.
DEBUG_VARIABLE = "PPO_MPI_DEBUG"
# Where a job failed, as its summary's `failed_in` says. It is null for a callback or a log.
IN_ROLLOUT, IN_UPDATE, DIVERGED = "rollout", "update", "divergence"
_ENV_OPTIONS = [n for n, o in OPTIONS.items() if o.builds == "environment" and o.group != "Output"]


def debugging_advice(folder: Path, config: Config, episode: dict[str, Any] | None) -> str:
    lines = [
        "To reach this failure in one process under pdb, from the last checkpoint and in a "
        "temporary copy of the run:",
        f"  {_debug_command(folder)}",
    ]
    if isinstance(episode, dict) and episode.get("actions") is not None:
        with suppress(OSError):
            command = _save_episode(folder / FAILED_EPISODE, config, episode)
            lines += [f"To replay environment {episode['index']}'s episode alone:", f"  {command}"]
    return "\n".join(lines)


def _save_episode(path: Path, config: Config, episode: dict[str, Any]) -> str:
    """Returns the command that replays it."""
    arrays: Arrays = {}
    if episode.get("is_evaluation"):
        config = for_evaluation(config)
    options = shareable(storable({name: getattr(config, name) for name in _ENV_OPTIONS}))
    content = {"episode": encode(episode, arrays), "options": encode(options, arrays)}
    write_bundle(path, arrays, content)
    env = ["--env", "MODULE:FACTORY"] if is_placeholder(options["env"]) else []
    return _command([sys.executable, "-m", "ppo_mpi.replay", str(path), *env])


def _command(words: list[str]) -> str:
    """For a shell, with control characters in a form that it reads and a terminal only shows."""

    def quoted(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        plain = {byte: chr(byte) for byte in range(32, 127) if chr(byte) not in "'\\"}
        return "$'" + "".join(plain.get(b, f"\\{b:03o}") for b in os.fsencode(word)) + "'"

    return " ".join(map(quoted, words))


def _debug_command(folder: Path) -> str:
    pdb = [sys.executable, "-m", "pdb", "-c", "continue"]
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    module = spec.name if spec else Path(sys.argv[0]).name
    commands, prompts = ("ppo_mpi.train", "ppo_mpi.__main__", "ppo-mpi"), ("-c", "-", "")
    if module in (*commands, *prompts, "ipykernel_launcher"):
        return _command([*pdb, "-m", "ppo_mpi.train", f"--resume={folder}", "--scratch"])
    # A script has callbacks and factories that only the script can supply.
    script = ["-m", module.removesuffix(".__main__")] if spec else sys.argv[:1]
    return _command(["env", f"{DEBUG_VARIABLE}={folder}", *pdb, *script, *hidden(sys.argv[1:])])
