"""One policy's experience in one shard: a sequence of moves, or track, for each agent in each game.

A move is open until its agent acts again or leaves, and earns all reward until then. One that is
still open when a rollout ends is carried into the next.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.base.moments import Moments, moments_of
from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.config.plan import row_samples
from ppo_mpi.learn.advantages import running_returns
from ppo_mpi.learn.rollout import Report, Rollout, Tails
from ppo_mpi.nets.backend import Acted, Actor
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.nets.observations import Observations


class After(NamedTuple):
    """What agents saw after their moves, and the memory that they had then."""

    obs: Observations
    memory: np.ndarray | None


class Tracks:
    def __init__(self, spec: ModelSpec, actor: Actor) -> None:
        self._spec, self._actor = spec, actor
        codecs = spec.codecs
        obs = codecs.observation.encode_each([copy.deepcopy(codecs.observation.space).sample()])
        obs |= {"mask": np.ones((1, codecs.action.logits), bool)} if spec.masked else {}
        self._moves: list[Tree] = []
        # With an entry for each row of `_moves`.
        self._tracks: list[int] = []
        self._first: list[bool] = []
        self._rewards: list[float] = []
        # The row of each track's open move, and the tracks whose agent has moved in its episode.
        self._open: dict[int, int] = {}
        self._under_way: set[int] = set()
        # By row: whether the agent was terminated, for moves that it left after.
        self._ended: dict[int, bool] = {}
        self._after: list[tuple[list[int], After]] = []
        self._discounted: dict[int, float] = {}
        # An entry of no rows gives every field its shape, whether or not anyone moves.
        none = np.zeros(0, np.float32)
        acted = Acted(np.zeros((0, codecs.action.width), np.float32), none, none, None)
        self.add(
            [], {name: array[:0] for name, array in obs.items()}, actor.initial_memory(0), acted
        )

    def add(
        self, tracks: list[int], obs: Observations, memory: np.ndarray | None, acted: Acted
    ) -> None:
        """`memory` is what the agents had before they moved."""
        self._moves.append(
            {
                "obs": obs,
                "action": acted.action,
                "logp": acted.logp,
                "value": acted.value,
                "memory": memory,
            }
        )
        self._open.update(
            zip(tracks, range(len(self._tracks), len(self._tracks) + len(tracks)), strict=True)
        )
        self._tracks += tracks
        self._first += [track not in self._under_way for track in tracks]
        self._rewards += [0.0] * len(tracks)
        self._under_way.update(tracks)

    def is_open(self, track: int) -> bool:
        return track in self._open

    def earn(self, track: int, reward: float) -> None:
        """Before an agent's first move, there is nothing to credit."""
        if track in self._open:
            self._rewards[self._open[track]] += reward

    def end(self, track: int, terminated: bool, after: After | None) -> None:
        self._ended[self._open[track]] = terminated
        self._under_way.remove(track)
        self.close([track], after)

    def close(self, tracks: list[int], after: After | None) -> None:
        """These tracks' open moves have earned all that they will."""
        rows = [self._open.pop(track) for track in tracks]
        if after:
            self._after.append((rows, after))

    def forget(self, is_gone: Callable[[int], bool]) -> None:
        """Between rollouts: drop the tracks of games that are abandoned."""
        state = self.state_dict()
        kept = [row for row, track in enumerate(self._tracks) if not is_gone(track)]
        self._keep(state["moves"], kept)
        self._under_way = {track for track in self._under_way if not is_gone(track)}

    def rollout(self, key: int) -> tuple[Rollout, list[int]]:
        """All closed moves, with a row of steps for each track; and those tracks."""
        moves = tree_map(lambda *parts: np.concatenate(parts), *self._moves)
        carried = sorted(self._open.values())
        self._link_to_carried(moves, carried)
        closed = np.ones(len(self._tracks), bool)
        closed[carried] = False
        tracks, places, length = _laid_out(
            np.array(self._tracks, np.int64), closed, row_samples(self._spec.config)
        )
        size = max(1, len(tracks)) * length

        def spread(field: np.ndarray) -> np.ndarray:
            padded = np.zeros((size, *field.shape[1:]), field.dtype)
            padded[places[closed]] = field[closed]
            return padded

        done, terminated = np.zeros((2, len(closed)), bool)
        done[list(self._ended)], terminated[list(self._ended)] = True, list(self._ended.values())
        fields = {"reward": np.array(self._rewards), "first": np.array(self._first, bool)}
        steps = tree_map(
            spread, moves | fields | {"done": done, "terminated": terminated, "valid": closed}
        )
        memory, valid = steps.pop("memory"), steps["valid"]
        steps["cut"] = steps["done"] | ~np.append(valid[1:], False) | ~valid
        steps["cut"][length - 1 :: length] = True

        none = After(
            {k: a[:0] for k, a in moves["obs"].items() if k != "mask"},
            self._actor.initial_memory(0),
        )
        after = tree_map(lambda *parts: np.concatenate(parts), none, *(a for _, a in self._after))
        tails = Tails(
            self._actor, places[[row for rows, _ in self._after for row in rows]], after.obs
        )
        steps["next_value"] = tails.next_values(steps["value"], after.memory, key) * valid
        rollout = Rollout(steps, Report(0, []), (size // length, length), tails=tails)
        rollout.codec = self._spec.codecs.observation
        if memory is not None:
            rollout.row_steps = self._spec.config.chunk_steps
            rollout.context = {"memory": memory[:: rollout.row_steps].copy()}
        self._keep(moves, carried)
        return rollout, tracks

    def returns(self, rollout: Rollout, tracks: list[int], gamma: float) -> Moments:
        """Of the running discounted return, whose deviation scales the rewards."""
        if not tracks:
            return Moments()
        reward, first, valid = (
            rollout.steps[name].reshape(rollout.shape) for name in ("reward", "first", "valid")
        )
        before = np.array([self._discounted.get(track, 0.0) for track in tracks])
        running = running_returns(reward, first, before, gamma)
        last = running[np.arange(len(tracks)), valid.sum(1) - 1]
        self._discounted.update(zip(tracks, last.tolist(), strict=True))
        return moments_of(running[valid])

    def state_dict(self) -> dict[str, Any]:
        """Between rollouts, when the only moves are the carried ones."""
        (moves,) = self._moves
        rows = {
            "moves": moves,
            "tracks": self._tracks,
            "first": self._first,
            "rewards": self._rewards,
        }
        return rows | {"under_way": sorted(self._under_way), "discounted": self._discounted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tracks, self._first, self._rewards = state["tracks"], state["first"], state["rewards"]
        self._under_way, self._discounted = set(state["under_way"]), dict(state["discounted"])
        self._keep(state["moves"], list(range(len(self._tracks))))

    def _link_to_carried(self, moves: Tree, carried: list[int]) -> None:
        """The move before a carried one bootstraps from what the agent saw at that one."""
        before = {
            track: row for row, track in enumerate(self._tracks) if self._open.get(track, -1) > row
        }
        rows = [row for row in carried if not self._first[row] and self._tracks[row] in before]
        seen = {name: array for name, array in moves["obs"].items() if name != "mask"}
        after = tree_map(lambda array: array[rows], After(seen, moves["memory"]))
        self._after.append(([before[self._tracks[row]] for row in rows], after))

    def _keep(self, moves: Tree, rows: list[int]) -> None:
        self._moves = [tree_map(lambda array: array[rows], moves)]
        self._tracks = [self._tracks[row] for row in rows]
        self._first = [self._first[row] for row in rows]
        self._rewards = [self._rewards[row] for row in rows]
        self._open = {track: row for row, track in enumerate(self._tracks)}
        self._ended, self._after = {}, []


def _laid_out(
    tracks: np.ndarray, closed: np.ndarray, chunk: int
) -> tuple[list[int], np.ndarray, int]:
    """The tracks with closed moves, each move's flat place in [tracks, length], and that length."""
    names, rows, counts = np.unique(tracks[closed], return_inverse=True, return_counts=True)
    length = -(-int(counts.max(initial=1)) // chunk) * chunk
    order = np.argsort(rows, kind="stable")
    steps = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
    places = np.zeros(len(tracks), np.int64)
    places[closed.nonzero()[0][order]] = rows[order] * length + steps
    return names.tolist(), places, length
