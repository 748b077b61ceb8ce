"""The latest finished episodes, over all shards."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

WINDOW = 100

# Step of the rollout at which it ended, environment, raw return, length, and logged info values.
# A plain tuple, since hundreds cross between ranks in each iteration.
Episode = tuple[int, int, float, int, dict[str, float]]


@dataclass
class EpisodeWindow:
    count: int = 0
    latest: list[Episode] = field(default_factory=list)

    def add(self, shards: Iterable[Sequence[Episode]], count: int) -> None:
        """Each shard need bring only its latest WINDOW; `count` is how many finished in all."""
        finished = sorted(episode for episodes in shards for episode in episodes)
        self.count += count
        self.latest = (self.latest + finished)[-WINDOW:]

    def figures(self, info_keys: Sequence[str] = ()) -> dict[str, Any]:
        infos = [episode[4] for episode in self.latest] if info_keys else []
        return {key: _mean([i[key] for i in infos if key in i]) for key in info_keys} | {
            "episodes": self.count,
            "episode_return": _mean([episode[2] for episode in self.latest]),
            "episode_length": _mean([episode[3] for episode in self.latest]),
        }


def info_values(
    info: Mapping[str, Any], keys: Sequence[str], warn: Callable[[str], None]
) -> dict[str, float]:
    values = {}
    for key in keys:
        try:
            if key in info:
                values[key] = float(info[key])
        except (TypeError, ValueError):
            warn(f"info[{key!r}] is a {type(info[key]).__name__}, not a number, and is not logged.")
    return values


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
