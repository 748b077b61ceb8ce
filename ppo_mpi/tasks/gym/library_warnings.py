"""Keep what libraries say as they make an environment from repeating for each one, on each rank."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ppo_mpi.base.messages import log

_DECORATION = re.compile(r"\x1b\[[0-9;]*m|WARN: ")


@contextmanager
def logging_warnings() -> Iterator[None]:
    """Hand warnings to the log, which says each once. It covers the libraries already imported."""

    def python_warning(message: Any, *where: Any, **more: Any) -> None:
        log.warning(_DECORATION.sub("", str(message)))

    def mujoco_warning(message: str) -> None:
        # Gymnasium's own model files earn these, and no user can act on them.
        if "is deprecated" not in message:
            log.warning(f"MuJoCo: {message}")

    with ExitStack() as undo:
        undo.callback(setattr, warnings, "showwarning", warnings.showwarning)
        warnings.showwarning = python_warning
        if mujoco := sys.modules.get("mujoco"):
            # The default handler also writes MUJOCO_LOG.TXT into the working folder.
            undo.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
            mujoco.set_mju_user_warning(mujoco_warning)
        if ale := sys.modules.get("ale_py"):
            # ALE's environment sets this level itself, but only after the banner.
            ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
        yield
