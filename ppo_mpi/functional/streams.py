"""Random streams, each derived from the seed, a purpose and indices: never from rank or clock."""

import zlib

import numpy as np


def stream(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    return np.random.default_rng(_sequence(seed, purpose, indices))


def derived_seed(seed: int, purpose: str, *indices: int) -> int:
    """A seed below 2³¹, which every environment library accepts."""
    return int(_sequence(seed, purpose, indices).generate_state(1)[0] >> 1)


def _sequence(seed: int, purpose: str, indices: tuple[int, ...]) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *indices))
