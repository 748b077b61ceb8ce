"""The past policies that self-play draws its opponents from."""

from collections.abc import Callable, Mapping
from typing import Any

from ppo_mpi.base.encoding import Arrays
from ppo_mpi.nets.backend import Actor, Backend


class Pool:
    """At most `size` slots, alike on every rank. Each holds all policies as they once were."""

    def __init__(self, size: int, make: Callable[[str], Backend]) -> None:
        self._size, self._make = size, make
        self._slots: list[dict[str, Arrays]] = []
        self._actors: dict[tuple[int, str], Backend] = {}
        self._added = 0

    def __len__(self) -> int:
        return len(self._slots)

    def actor(self, slot: int, policy: str) -> Actor:
        return self._actors[slot, policy]

    def add(self, backends: Mapping[str, Backend]) -> None:
        """In a full pool it replaces the oldest but one.

        The first stays: a policy that meets only strong play forgets how to punish weak play.
        """
        past = {
            policy: {name: array.copy() for name, array in backend.tensors().items()}
            for policy, backend in backends.items()
        }
        self._fill(self._added and 1 + (self._added - 1) % (self._size - 1), past)
        self._added += 1

    def state_dict(self) -> dict[str, Any]:
        return {"slots": list(self._slots), "added": self._added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._added = state["added"]
        for slot, past in enumerate(state["slots"]):
            self._fill(slot, past)

    def _fill(self, slot: int, past: dict[str, Arrays]) -> None:
        self._slots[slot : slot + 1] = [past]
        for policy, tensors in past.items():
            if (slot, policy) not in self._actors:
                self._actors[slot, policy] = self._make(policy)
            self._actors[slot, policy].load_tensors(tensors)
