"""Random streams, each derived from the seed, a purpose and indices: never from rank or clock."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ppo_mpi.base.generators import Generators

# Between keys that must draw differently. Torch's CPU generator reads only the low 32 bits of one.
KEY_STRIDE = 0x9E3779B1


def stream(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    return np.random.default_rng(_sequence(seed, purpose, indices))


def derived_seed(seed: int, purpose: str, *indices: int) -> int:
    """A seed below 2³¹, which every environment library accepts."""
    return int(_sequence(seed, purpose, indices).generate_state(1)[0] >> 1)


def policy_seed(seed: int, number: int) -> int:
    """The root of the streams of a run's policy. The first has the run's own."""
    return derived_seed(seed, "policy", number) if number else seed


def _sequence(seed: int, purpose: str, indices: tuple[int, ...]) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *indices))


@contextmanager
def borrowed_global_generators(seed: int) -> Iterator[None]:
    """Users' code that draws from these must neither disturb the process nor depend on its rank."""
    with Generators(seed):
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)
        yield
