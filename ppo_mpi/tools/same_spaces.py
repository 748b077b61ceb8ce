"""A stored policy plays only in the spaces that it was trained on."""

from typing import Any

import gymnasium as gym

from ppo_mpi.errors import UsageError
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.nets.spaces import leaves


def check_spaces(trained: Codecs, found: Codecs, where: str) -> None:
    for role in "observation", "action":
        then, now = (getattr(codecs, role).space for codecs in (trained, found))
        if not _alike(then, now, role):
            raise UsageError(
                f"The policy was trained on the {role} space {then}, but {where} has {now}. "
                "Use the environment that it trained in."
            )


def _alike(first: Any, second: Any, role: str) -> bool:
    """An observation Box's bounds do not enter the policy, so they may differ."""
    ours, theirs = (list(leaves(space, role)) for space in (first, second))
    return len(ours) == len(theirs) and all(
        path == other_path
        and (a == b or (role == "observation" and _are_boxes(a, b) and a.shape == b.shape))
        for (path, a), (other_path, b) in zip(ours, theirs, strict=True)
    )


def _are_boxes(*spaces: Any) -> bool:
    return all(isinstance(space, gym.spaces.Box) for space in spaces)
