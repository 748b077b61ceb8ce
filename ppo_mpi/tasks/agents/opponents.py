"""Who plays the seats that are not learned from: past policies, and the run's `opponent`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mpi.base.encoding import Arrays
from ppo_mpi.base.moments import Moments
from ppo_mpi.config.arguments import stored_name
from ppo_mpi.config.files import storable
from ppo_mpi.config.naming import is_placeholder, name_of
from ppo_mpi.config.options import Config, Named
from ppo_mpi.config.sharing import check_secrets, revealed, shareable
from ppo_mpi.config.trust import Origin, note_as_own
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.backend import Backend
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.agents.games import Game
from ppo_mpi.tasks.agents.players import (
    FunctionPlayer,
    Networks,
    Player,
    RandomPlayer,
    StoredPlayer,
)
from ppo_mpi.tasks.agents.roster import Roster, SeparateBackends, roster_for
from ppo_mpi.tasks.backends import choose_backend
from ppo_mpi.tasks.policy_file import StoredPolicy

# Players are numbered by their slot in the pool, but for these two.
LIVE, OPPONENT = -1, -2
# In a policy file, before the names of the opponent's tensors.
_PREFIX = "opponent:"
_FUNCTION = re.compile(r"[\w.]+:[\w.]+\s*(\(.*)?", re.DOTALL)


@dataclass(frozen=True)
class Opponent:
    """What `opponent` names. A stored policy is read once, and then kept with the run."""

    named: Named
    policy: StoredPolicy | None = None

    @classmethod
    def read(cls, named: Any, trust: bool, world: World) -> "Opponent":
        """Collective. Rank 0 reads for all: a live run may replace its file between two reads."""
        if callable(named) or _needs_no_file(named):
            return cls(named)

        def policy() -> StoredPolicy:
            if not (path := Path(named).expanduser()).exists():
                raise UsageError(
                    f"The opponent {named} does not exist. Give random, a run folder, a policy "
                    "file, or module:function(observation, mask)."
                )
            if not (found := StoredPolicy.read(path, trust=trust)).agents:
                raise UsageError(f"The opponent {named} has one agent. Name a run of this game.")
            # Without its own opponent, or each generation's file would hold all earlier ones.
            own = {name: found.of_policy(name) for name in found.spec["policies"]}
            return replace(StoredPolicy.joined(own, found.agents), origin=found.origin)

        return cls(str(named), world.from_root(policy))

    @classmethod
    def kept_in(cls, stored: StoredPolicy) -> "Opponent | None":
        """The one that a stored policy trained against."""
        if not (kept := stored.spec.get("opponent")):
            return None
        options = revealed({"opponent": kept["name"]})
        if "policy" in kept:
            own = (item for item in stored.tensors.items() if item[0].startswith(_PREFIX))
            tensors = {name.removeprefix(_PREFIX): array for name, array in own}
            return cls.restored(kept["name"], {"tensors": tensors, **kept}, stored.origin)
        if is_placeholder(kept["name"]):
            raise UsageError(
                f"This run's opponent is {kept['name']}, which cannot be imported by name. "
                "Name it, or another, with --opponent."
            )
        if stored.origin:
            stored.origin.check(options)
        check_secrets(options)
        return cls(options["opponent"])

    def beside(self, stored: StoredPolicy) -> StoredPolicy:
        """The run's policy with its opponent, for `kept_in`."""
        kept = {"name": shareable({"opponent": stored_name(self.named)})["opponent"]}
        kept |= self.state_dict()
        tensors = {_PREFIX + name: array for name, array in kept.pop("tensors", {}).items()}
        return replace(
            stored, tensors=stored.tensors | tensors, spec=stored.spec | {"opponent": kept}
        )

    def state_dict(self) -> dict[str, Any]:
        return {"policy": self.policy.spec, "tensors": self.policy.tensors} if self.policy else {}

    @classmethod
    def restored(cls, named: Named, state: dict[str, Any], origin: Origin | None) -> "Opponent":
        """`origin` is that of the file which holds the state."""
        if not state:
            return cls(named)
        tensors = {name: array.copy() for name, array in state["tensors"].items()}
        return cls(named, StoredPolicy(tensors, state["policy"], Moments(), Moments(), origin))

    def player(
        self, game: Game, config: Config, backends: SeparateBackends, always_samples: bool
    ) -> Player:
        """`config` is that of the run which it plays against."""
        if not self.policy:
            return (
                RandomPlayer()
                if self.named == "random"
                else FunctionPlayer(self.named, config.seed)
            )
        try:
            roster, actors = seated(game, self.policy, self._config(config.model), backends)
        except UsageError as error:
            raise UsageError(f"The opponent {self.named} cannot play. {error}") from None
        return StoredPlayer(roster, actors, always_samples)

    def note_as_own(self, run: Path) -> None:
        """Once its code has passed the gate: this user's run will now name that code too."""
        if self.policy:
            config = ModelSpec.from_json(self.policy.members[0].spec).config
            note_as_own(storable({n: getattr(config, n) for n in ("model", "distribution")}), run)

    def _config(self, model: Named | None) -> Config:
        """The first policy's options build them all."""
        assert self.policy
        first = self.policy.members[0]
        # One that has no name to be imported by can only be that of the run which it plays against.
        if is_placeholder(theirs := ModelSpec.from_json(first.spec).config.model):
            if theirs != name_of(model):
                raise UsageError(f"Its model is {theirs}. Train it with one that can be imported.")
            return first.model_spec(model=model).config
        return first.model_spec().config


def seated(
    game: Game, stored: StoredPolicy, config: Config, backends: SeparateBackends
) -> tuple[Roster, Networks]:
    """A stored run's policies, ready to play this game."""
    members = {name: stored.of_policy(name) for name in stored.spec["policies"]}
    trained = {name: ModelSpec.from_json(own.spec) for name, own in members.items()}
    roster, actors = roster_for(game, config, stored.agents, trained), {}
    for policy, spec in roster.specs.items():
        actors[policy] = backends.make(choose_backend(spec)[0], spec)
        members[policy].load_into(actors[policy])
    return roster, Networks(actors)


class Opponents:
    """The players that a run does not train, by number. They are alike on every rank.

    Each of the pool's slots holds all of the run's policies as they once were.
    """

    def __init__(self, config: Config, make: Callable[[str], Backend]) -> None:
        self._config, self._make = config, make
        self.players: dict[int, Player] = {}
        self._slots: list[dict[str, Arrays]] = []
        self._actors: dict[int, dict[str, Backend]] = {}
        self._added = 0

    def draw(self, roster: Roster, rng: np.random.Generator) -> list[int]:
        """Who plays each agent in a new episode."""
        share, agents = self._config.self_play, range(len(roster.names))
        if share and rng.random() < share:
            other = int(rng.integers(len(self._slots)))
        elif OPPONENT in self.players:
            other = OPPONENT
        else:
            return [LIVE for _ in agents]
        sides = roster.sides
        side = sides[rng.integers(len(sides))]
        return [LIVE if agent in side else other for agent in agents]

    def follow(self) -> None:
        """A callback may have changed a global that their model reads."""
        for player in self.players.values():
            networks = player.networks if isinstance(player, StoredPlayer) else player
            for actor in networks.actors.values() if isinstance(networks, Networks) else ():
                actor.follow()

    def add_to_pool(self, backends: Mapping[str, Backend]) -> None:
        """In a full pool it replaces the oldest but one.

        The first stays: a policy that meets only strong play forgets how to punish weak play.
        """
        past = {
            policy: {name: array.copy() for name, array in backend.tensors().items()}
            for policy, backend in backends.items()
        }
        self._fill(self._added and 1 + (self._added - 1) % (self._config.pool_size - 1), past)
        self._added += 1

    def state_dict(self) -> dict[str, Any]:
        """The pool's."""
        return {"slots": list(self._slots), "added": self._added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._added = state["added"]
        for slot, past in enumerate(state["slots"]):
            self._fill(slot, past)

    def _fill(self, slot: int, past: dict[str, Arrays]) -> None:
        self._slots[slot : slot + 1] = [past]
        if slot not in self._actors:
            self._actors[slot] = {policy: self._make(policy) for policy in past}
            self.players[slot] = Networks(self._actors[slot])
        for policy, tensors in past.items():
            self._actors[slot][policy].load_tensors(tensors)


def _needs_no_file(named: Any) -> bool:
    if not isinstance(named, str):
        return False
    return named == "random" or is_placeholder(named) or bool(_FUNCTION.fullmatch(named))
