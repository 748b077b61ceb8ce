"""Act for several of a rank's shards in one pass of torch, with the same bits on any rank count.

A row's result in torch depends on the shape of its batch and on its place there, though not on the
other rows' values. So shards form fixed groups, and a pass always has room for a whole group. The
places of shards that live on other ranks are filled with any row, and their results dropped.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ppo_mpi.nets.network import ModelSpec

# Up to these sizes a pass costs about the same however full it is: the calls outweigh the sums.
_MOST_ROWS, _MOST_PRODUCTS = 32, 2**20


class Pass(NamedTuple):
    fill: np.ndarray  # the row in each place
    rows: np.ndarray
    places: np.ndarray  # of those rows


def may_share_passes(spec: ModelSpec) -> bool:
    """A user's network may mix its rows, and whatever draws numbers needs each shard's own key."""
    is_plain = not spec.network.has_user_code and spec.config.has_log_std
    return is_plain or spec.config.device != "cpu"  # where equal bits are not promised


def rows_of_a_pass(spec: ModelSpec, weights: int) -> int:
    return 0 if spec.codecs.observation.images else min(_MOST_ROWS, _MOST_PRODUCTS // weights)


@lru_cache(maxsize=8)
def passes(count: int, shards: range, all_shards: int, most_rows: int) -> list[Pass]:
    """For `count` rows among which `shards` take turns. A pass has room for one shard at least.

    A shard's place, and the size of its pass, follow from its index and its own rows alone.
    """
    fills: dict[tuple[int, int], np.ndarray] = {}
    for position, shard in enumerate(shards):
        rows = np.arange(position, count, len(shards))
        members = min(all_shards, max(1, most_rows // len(rows)))
        group, member = divmod(shard, members)
        fills.setdefault((group, len(rows)), np.full((members, len(rows)), -1))[member] = rows
    flat = [fill.ravel() for fill in fills.values()]
    return [Pass(fill, fill[fill >= 0], np.flatnonzero(fill >= 0)) for fill in flat]
