"""Who chooses a move: the run's networks, live or past; chance; a stored policy; or a function."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.spaces import Box, Discrete

from ppo_mpi.base.generators import Generators
from ppo_mpi.base.messages import log
from ppo_mpi.base.trees import on_host
from ppo_mpi.config.arguments import stored_name
from ppo_mpi.config.binding import load_bound
from ppo_mpi.config.options import Named
from ppo_mpi.errors import TrainingError, UsageError
from ppo_mpi.nets.backend import Acted, Actor, Backend
from ppo_mpi.nets.codecs import ActionCodec, Observations
from ppo_mpi.nets.spaces import is_out_of_bounds, misfit, nest, pick
from ppo_mpi.tasks.agents.roster import Roster, Sight
from ppo_mpi.tasks.gym.group import DIVERGED

# An agent's recurrent state. None before its first move, and for a player that has none.
Memory = np.ndarray | None


class Turn(NamedTuple):
    """Agents of one of the roster's policies, which one player moves at once."""

    roster: Roster
    policy: str
    sights: Sequence[Sight]
    # As that policy reads them.
    obs: Observations
    memories: Sequence[Memory]
    # With none, a network takes its most likely action.
    noise: np.ndarray | None
    key: int
    rng: np.random.Generator

    @property
    def codec(self) -> ActionCodec:
        return self.roster.specs[self.policy].codecs.action

    @property
    def masks(self) -> Sequence[Any]:
        return self.obs.get("mask", [None] * len(self.sights))  # type: ignore[return-value]


class Moved(NamedTuple):
    """For each agent of a turn: the game's own action, and its memory afterwards."""

    actions: Sequence[Any]
    memories: Sequence[Memory]
    # If the run's own networks chose them.
    acted: Acted | None = None


class Player(Protocol):
    def move(self, turn: Turn) -> Moved:
        """All that it draws must follow from the turn."""


@dataclass(frozen=True)
class Networks:
    """An actor for each policy of the turns' roster."""

    actors: Mapping[str, Backend]

    def move(self, turn: Turn) -> Moved:
        actor = self.actors[turn.policy]
        acted = actor.act(turn.obs, turn.noise, stacked(actor, turn.memories), turn.key)
        if not np.isfinite(acted.action).all():
            raise TrainingError(DIVERGED)
        memories = turn.memories if acted.memory is None else list(acted.memory)
        return Moved(turn.codec.decode_each(acted.action), memories, acted)


class RandomPlayer:
    def move(self, turn: Turn) -> Moved:
        actions = [turn.roster.random_action(turn.policy, mask, turn.rng) for mask in turn.masks]
        return Moved(actions, turn.memories)


@dataclass(frozen=True)
class StoredPlayer:
    """Another run's policies, which group the agents and read the game in their own way."""

    roster: Roster
    networks: Networks
    # Whether it samples its moves even in a turn that has no noise.
    always_samples: bool

    def move(self, turn: Turn) -> Moved:
        noise, actions, memories = turn.noise, dict[int, Any](), list(turn.memories)
        if noise is None and self.always_samples:
            noise = turn.codec.noise(turn.rng, 1, len(turn.sights))[0]
        rows_of: dict[str, list[int]] = {}
        for row, sight in enumerate(turn.sights):
            rows_of.setdefault(self.roster.policy_of[sight.agent], []).append(row)
        for policy, rows in rows_of.items():
            sights, before = [turn.sights[row] for row in rows], [memories[row] for row in rows]
            obs = self.roster.encode_to_play(policy, sights)
            draws = None if noise is None else noise[rows], int(turn.rng.integers(2**62))
            own = Turn(self.roster, policy, sights, obs, before, *draws, turn.rng)
            moved = self.networks.move(own)
            for row, action, memory in zip(rows, moved.actions, moved.memories, strict=True):
                actions[row], memories[row] = action, memory
        return Moved([actions[row] for row in sorted(actions)], memories)


class FunctionPlayer:
    """function(observation, mask), whose moves are held to the game's space and mask."""

    def __init__(self, named: Named, seed: int) -> None:
        self._name = stored_name(named)
        with Generators(0):  # for what the user's modules draw as they are imported
            self._choose = function = load_bound(named, "opponent", seed)
        # `Generators.share` looks for a module's own generators among the methods of a class.
        plain = getattr(function, "func", function)
        self._owners = getattr(plain, "__self__", plain), type("Owner", (), {"choose": plain})()
        if hasattr(self._owners[0], "state_dict") and not hasattr(self._owners[0], "parameters"):
            log.warning(
                f"The state_dict of opponent={self._name} is not saved, since it serves many games "
                "on each rank. For exact resumes, let its moves follow from its arguments alone."
            )

    def move(self, turn: Turn) -> Moved:
        generators = Generators(int(turn.rng.integers(2**62)))
        generators.share(self._owners)
        with generators:
            each = zip(turn.sights, turn.masks, strict=True)
            return Moved([self._action(*pair, turn.codec) for pair in each], turn.memories)

    def _action(self, sight: Sight, mask: np.ndarray | None, codec: ActionCodec) -> Any:
        agent = sight.game.agents[sight.agent]
        try:
            action = self._choose(sight.seen.obs, None if mask is None else mask.copy())
        except Exception as error:
            error.add_note(f"In opponent={self._name}, as it chose a move for {agent!r}.")
            raise
        if isinstance(space := codec.space, Discrete) and isinstance(action, (int, np.integer)):
            index = int(action) - int(space.start)  # the usual case needs no arrays
            if 0 <= index < space.n and (mask is None or mask[index]):
                return space.dtype.type(action)
        if not _is_in_space(action := on_host(action), codec):
            remedy = f"Return one action of its space, {space}."
        elif mask is not None and not _is_legal(values_of(action, codec), mask, codec):
            remedy = f"Return one that its mask allows: {mask.astype(int).tolist()}."
        else:
            return action_of(values_of(action, codec), codec)
        raise UsageError(f"opponent={self._name} chose {action!r} for {agent!r}. {remedy}")


def stacked(actor: Actor, memories: Sequence[Memory]) -> Memory:
    """A new array with a row for each."""
    rows = actor.initial_memory(len(memories))
    if rows is not None:
        for row, memory in enumerate(memories):
            rows[row] = 0 if memory is None else memory
    return rows


def values_of(action: Any, codec: ActionCodec) -> list[float]:
    """As wide as an encoded row, but neither scaled nor squashed, and so exact."""
    return [float(value) for path in codec.leaves for value in np.ravel(pick(action, path))]


def action_of(values: Sequence[float], codec: ActionCodec) -> Any:
    """The inverse of `values_of`."""

    def part(path: Any) -> Any:
        leaf = codec.leaves[path]
        array = np.array(values[leaf.columns]).astype(leaf.space.dtype).reshape(leaf.space.shape)
        return array[()] if isinstance(leaf.space, Discrete) else array

    return nest(codec.space, part)


def _is_in_space(action: Any, codec: ActionCodec) -> bool:
    for path, leaf in codec.leaves.items():
        try:
            values = np.asarray(pick(action, path))
        except (KeyError, IndexError, TypeError, ValueError):
            return False
        if misfit("", leaf.space, values) or not np.isfinite(values).all():
            return False
        if isinstance(leaf.space, Box) and is_out_of_bounds(values, leaf.space):
            return False
    return True


def _is_legal(values: list[float], mask: np.ndarray, codec: ActionCodec) -> bool:
    lowest = (low for leaf in codec.leaves.values() for low in leaf.offset.tolist())
    each = zip(values, lowest, codec.sizes, accumulate(codec.sizes), strict=False)
    return all(mask[end - size + int(value) - low] for value, low, size, end in each)
