"""Trained parameters as views of one flat vector, which follows what users do to the modules."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from ppo_mpi.errors import UsageError

# By name: a parameter's place in the vector until now, or None if it had none.
Places = dict[str, int | None]


class FlatWeights:
    """A parameter keeps its place when it is frozen, renamed, or replaced by one of its shape."""

    def __init__(self, owners: nn.Module, device: torch.device) -> None:
        """`owners` holds the "network", and after it the hooks' modules."""
        self._owners, self.device = owners, device
        # Some of a GPU's products refuse an operand that does not start on 16 bytes. On a CPU
        # there are no gaps: the kernels expect none, and they would change the rounding.
        self._multiple = 1 if device.type == "cpu" else 4
        self.trained: dict[str, Tensor] = {}
        # The weights, Adam's moments and the moving average; and each one's part for a parameter.
        self.vectors: dict[str, Tensor] = {}
        self._views: dict[str, list[Tensor]] = {}
        self.follow()

    def named(self) -> dict[str, Tensor]:
        return {name.removeprefix("network."): p for name, p in self._owners.named_parameters()}

    def follow(self) -> Places | None:
        """Take up whatever was done to the modules. Returns the places if parameters changed."""
        named, held = self.named(), set(map(id, self.trained.values()))
        names = {id(parameter): name for name, parameter in named.items()}
        places: Places = {}
        for place, (name, old) in enumerate(self.trained.items()):
            name = names.get(id(old), name)
            heir = named.get(name)
            is_free = heir is old or id(heir) not in held
            if heir is not None and is_free and heir.shape == self._views["weights"][place].shape:
                places[name] = place
        places |= {n: None for n, p in named.items() if p.requires_grad and n not in places}
        return self._take(named, places)

    def arrange(self, names: Sequence[str]) -> Places | None:
        """Give places to just these, in this order."""
        known = {name: place for place, name in enumerate(self.trained)}
        return self._take(self.named(), {name: known.get(name) for name in names})

    def adopt(self, vectors: dict[str, np.ndarray]) -> None:
        """Work on this memory, and so take its values."""
        for name, array in vectors.items():
            self._keep(name, torch.from_numpy(array))
        self.view("weights")

    def vector(self, name: str) -> Tensor:
        if name not in self.vectors:
            self._keep(name, torch.zeros_like(self.vectors["weights"]))
        return self.vectors[name]

    def view(self, name: str) -> None:
        """Let the parameters show that vector."""
        for parameter, view in zip(self.trained.values(), self._views[name], strict=True):
            parameter.data = view

    @property
    def layout(self) -> list[tuple[int, tuple[int, ...]]]:
        return list(zip(self._starts, map(tuple, self._shapes), strict=False))

    def split(self, vector: Tensor) -> list[Tensor]:
        each = zip(self._starts, self._shapes, strict=False)
        return [vector[start : start + shape.numel()].view(shape) for start, shape in each]

    def join(self, parts: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        flat = [part.reshape(-1) for part in parts]
        if self._gaps:
            flat = [piece for pair in zip(flat, self._gaps, strict=True) for piece in pair]
        return torch.cat(flat, out=out)

    def stored(self, name: str) -> np.ndarray:
        """Without gaps, and so alike for every device."""
        vector = self.vectors[name].cpu()
        if self._gaps:
            vector = torch.cat([part.reshape(-1) for part in self.split(vector)])
        return vector.numpy()

    def load(self, name: str, stored: np.ndarray) -> None:
        self.vector(name)
        parts = torch.as_tensor(stored).split([shape.numel() for shape in self._shapes])
        for view, part in zip(self._views[name], parts, strict=True):
            view.copy_(part.view(view.shape))

    @contextmanager
    def sparing_frozen(self) -> Iterator[None]:
        """A step on whole vectors would move them by momentum and decay, even with no gradient."""
        frozen = [place for place, p in enumerate(self.trained.values()) if not p.requires_grad]
        spared = [views[place] for views in self._views.values() for place in frozen]
        before = [view.clone() for view in spared]
        yield
        for view, values in zip(spared, before, strict=True):
            view.copy_(values)

    def _take(self, named: dict[str, Tensor], places: Places) -> Places | None:
        before, now = dict(self.trained), {name: named[name] for name in places}
        if any(p.dtype != torch.float32 for p in now.values()):
            raise UsageError(
                "The trained parameters of a model or hook must be float32. Call .float() on it."
            )
        kept = set(map(id, now.values()))
        for gone in (p for p in before.values() if id(p) not in kept):
            gone.data = gone.data.clone()  # its owner may still use it
        self.trained.clear()
        self.trained.update(now)
        if list(places.values()) != list(range(len(before))):
            self._lay_out(list(places.values()))
            return places
        each = zip(now.values(), self._views["weights"], strict=True)
        # All are read before any is written, since one may have been given another's memory.
        moved = [(p, view, p.detach().clone()) for p, view in each if not _shows(p, view)]
        for parameter, view, values in moved:
            parameter.data = view.copy_(values)
        is_same = all(before.get(name) is parameter for name, parameter in now.items())
        return None if is_same else places

    def _lay_out(self, places: list[int | None]) -> None:
        self._owners.to(self.device)
        weights = [parameter.detach() for parameter in self.trained.values()]
        gaps = [-part.numel() % self._multiple for part in weights]
        zeros = torch.zeros(self._multiple, device=self.device)
        self._gaps = [zeros[:gap] for gap in gaps] if any(gaps) else []
        self._shapes = [part.shape for part in weights]
        lengths = (part.numel() + gap for part, gap in zip(weights, gaps, strict=True))
        self._starts = list(accumulate(lengths, initial=0))
        self._keep("weights", self.join(weights))
        for name in self.vectors.keys() - {"weights"}:
            fresh = weights if name == "proximal" else map(torch.zeros_like, weights)
            each, old = zip(places, fresh, strict=True), self._views[name]
            self._keep(name, self.join([new if at is None else old[at] for at, new in each]))
        self.view("weights")

    def _keep(self, name: str, vector: Tensor) -> None:
        self.vectors[name], self._views[name] = vector, self.split(vector)


def _shows(parameter: Tensor, view: Tensor) -> bool:
    return parameter.data_ptr() == view.data_ptr() and parameter.is_contiguous()
