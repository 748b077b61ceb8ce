"""Who plays: each agent's policy, and how it reads what the agent sees."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from ppo_mpi.base.streams import policy_seed
from ppo_mpi.base.trees import on_host
from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.backend import Backend
from ppo_mpi.nets.codecs import (
    CENTRAL_KEY,
    MASK_KEY,
    OWN_KEY,
    ActionCodec,
    Codecs,
    ObservationCodec,
    Observations,
)
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.nets.spaces import misfit, parts_of
from ppo_mpi.tasks.agents.games import Game, Seen
from ppo_mpi.tasks.backends import make_backend
from ppo_mpi.tasks.gym.checks import inspect_observation
from ppo_mpi.tasks.policy_file import check_spaces


class Sight(NamedTuple):
    """What one agent sees in one game."""

    game: Game
    agent: int
    seen: Seen


class Roster:
    """Made from a game that has just been reset."""

    def __init__(self, game: Game, config: Config) -> None:
        self.names, self.info_keys = [str(agent) for agent in game.agents], config.info_keys
        self.has_opponent = config.opponent is not None
        self.spaces = [_spaces_of(game, agent) for agent in game.agents]
        self._checks_bounds = config.check_env != "never"
        self.policy_of = _assigned(config.policies, self.names, self.spaces)
        self.central = (
            CentralView(game, [own for own, _ in self.spaces]) if config.central_critic else None
        )
        infos = getattr(game.env, "infos", None) or dict(
            enumerate(s.info for s in game.acting.values())
        )
        has_masks = bool(game.masks) or any(MASK_KEY in info for info in infos.values())
        self.specs: dict[str, ModelSpec] = {}
        for number, policy in enumerate(dict.fromkeys(self.policy_of)):
            own = replace(config, seed=policy_seed(config.seed, number))
            observed, actions = self.spaces[self.policy_of.index(policy)]
            if self.central:
                parts = (
                    observed.items() if isinstance(observed, spaces.Dict) else [(OWN_KEY, observed)]
                )
                observed = spaces.Dict([*parts, (CENTRAL_KEY, self.central.space)])
                own = replace(own, critic_keys=(*config.critic_keys, CENTRAL_KEY))
            codecs = Codecs.of(observed, actions, own)
            masked = bool(codecs.action.logits) and (has_masks or codecs.observation.has_mask)
            self.specs[policy] = ModelSpec(own, codecs, masked)

    @property
    def sides(self) -> list[list[int]]:
        """Who plays together against an opponent: a policy's agents; with one policy, one agent."""
        agents = range(len(self.names))
        if len(self.specs) == 1:
            return [[agent] for agent in agents]
        return [[a for a in agents if self.policy_of[a] == policy] for policy in self.specs]

    def encode(self, policy: str, sights: Sequence[Sight], to_act: bool = True) -> Observations:
        """A batch with a row for each sight. An agent that will not act gets no mask."""
        spec, raw = self.specs[policy], [self._whole(sight) for sight in sights]
        return self._encoded(spec.codecs, spec.masked if to_act else None, sights, raw)

    def encode_to_play(self, policy: str, sights: Sequence[Sight]) -> Observations:
        """With zeros for what only the critic sees, so the game need keep no view."""
        spec, raw = self.specs[policy], [sight.seen.obs for sight in sights]
        obs = self._encoded(spec.codecs.of_policy, spec.masked, sights, raw)
        return spec.codecs.observation.with_blanks(obs)

    def digest(self, game: Game) -> int:
        """Of who is to act, and of what they see."""
        digest = zlib.crc32(repr(list(game.acting)).encode())
        for agent, seen in game.acting.items():
            sights = [Sight(game, agent, seen)]
            for array in self.encode(self.policy_of[agent], sights, to_act=False).values():
                digest = zlib.crc32(array.tobytes(), digest)
        return digest

    def random_action(self, policy: str, mask: np.ndarray | None, rng: np.random.Generator) -> Any:
        """Uniform over the legal choices, and between the bounds."""
        codec = self.specs[policy].codecs.action
        legal = np.ones(codec.logits, bool) if mask is None else mask.ravel()
        choices = np.split(legal, np.cumsum(codec.sizes))[:-1]
        picked = [rng.choice(choice.nonzero()[0]) for choice in choices]
        values = rng.uniform(-1, 1, codec.continuous)
        row = [*picked, *(np.arctanh(values) if codec.squashed else values)]
        return codec.decode_each(np.array([row], np.float32))[0]

    def _encoded(
        self, codecs: Codecs, masked: bool | None, sights: Sequence[Sight], raw: list[Any]
    ) -> Observations:
        for sight in sights:
            if sight.game.is_new:
                self._check(sight, acts=masked is not None)
        try:
            obs = codecs.observation.encode_each(raw)
        except (ValueError, TypeError, KeyError, IndexError):
            for sight in sights:
                self._check(sight, acts=False)
            raise
        if masked is None:
            obs.pop("mask", None)
        elif masked and "mask" not in obs:
            obs["mask"] = np.array([_mask(sight, codecs.action) for sight in sights])
        elif codecs.action.logits and not masked:
            for sight in (sight for sight in sights if MASK_KEY in sight.seen.info):
                late = f"has info[{MASK_KEY!r}], which no agent had at the reset"
                raise _breach(sight, f"{late}. Put its mask into its observation")
        if fault := codecs.fault_in(obs):
            raise _bad_value(sights[fault[0]], f"was given {fault[1]}")
        return obs

    def _whole(self, sight: Sight) -> Any:
        obs = sight.seen.obs
        if not self.central:
            return obs
        is_dict = isinstance(self.spaces[sight.agent][0], spaces.Dict)
        return {**(obs if is_dict else {OWN_KEY: obs}), CENTRAL_KEY: sight.game.view}

    def _check(self, sight: Sight, acts: bool) -> None:
        space, skips_bounds = self.spaces[sight.agent][0], not (acts and self._checks_bounds)
        if fault := inspect_observation(sight.seen.obs, space, (), skips_bounds):
            raise _bad_value(
                sight, f"was given an observation that does not fit its space: {fault}"
            )


class CentralView:
    """What a central critic sees: `env.state()`, or else all agents' observations end to end."""

    def __init__(self, game: Game, observed: list[Space]) -> None:
        self._codecs: list[ObservationCodec] = []
        try:
            if not callable(game.env.unwrapped.state):  # a game may keep its board under that name
                raise NotImplementedError
            state = np.asarray(on_host(game.env.state()))
            self.space = getattr(game.env, "state_space", None) or spaces.Box(
                -np.inf, np.inf, state.shape
            )
        except (NotImplementedError, AttributeError):
            self._codecs = [ObservationCodec(space) for space in observed]
            if any(codec.images for codec in self._codecs):
                raise UsageError(
                    "central_critic cannot join the agents' images. Give the environment a state()."
                ) from None
            self.space = spaces.Box(-np.inf, np.inf, (sum(c.features for c in self._codecs),))
        for name, space, values in parts_of(self(game), self.space):
            if fault := misfit(name.replace("observation", "state()", 1), space, values):
                raise UsageError(f"The environment's state does not fit its state_space: {fault}.")

    def __call__(self, game: Game) -> Any:
        if not self._codecs:
            return on_host(game.env.state())
        seen = game.observations()
        return np.concatenate(
            [
                codec.encode_each([seen[agent]])["vector"][0]
                if agent in seen
                else np.zeros(codec.features)
                for agent, codec in enumerate(self._codecs)
            ]
        )


class SeparateBackends:
    """A backend moves its module's parameters into one vector, so two cannot share any."""

    def __init__(self, host_rank: int = 0) -> None:
        self._host_rank = host_rank
        self._taken: set[Any] = set()

    def make(self, name: str, spec: ModelSpec) -> Backend:
        backend = make_backend(name, spec, self._host_rank)
        if spec.config.model:
            own = {weight for weight in backend.module.parameters() if weight.requires_grad}
            if own & self._taken:
                raise UsageError(
                    f"model={name_of(spec.config.model)} returned the same trained weights twice, "
                    "but each policy and each opponent needs its own. Build or deep-copy the "
                    "module on each call, or freeze the shared part."
                )
            self._taken |= own
        return backend


def roster_for(
    game: Game, config: Config, agents: Mapping[str, str], trained: Mapping[str, ModelSpec]
) -> Roster:
    """For policies that were `trained` in some game, in which `agents` names each agent's."""
    names = [str(agent) for agent in game.agents]
    # One policy can play any agents, such as more of them than it trained with.
    unknown = [name for name in names if name not in agents]
    if unknown and len(trained) > 1:
        raise UsageError(
            f"The environment has the agent {unknown[0]!r}, and the run has policies for "
            f"{', '.join(agents)}. Use the environment that it trained in."
        )
    only = next(iter(trained))
    config = replace(
        config,
        policies={name: agents.get(name, only) for name in names},
        critic_keys=tuple(key for key in config.critic_keys if key != CENTRAL_KEY),
    )
    roster = Roster(game, config)
    for policy, spec in roster.specs.items():
        where = f"the agent {names[roster.policy_of.index(policy)]!r}"
        check_spaces(trained[policy].codecs.of_policy, spec.codecs.of_policy, where)
    return roster


def _mask(sight: Sight, action: ActionCodec) -> np.ndarray:
    game, info = sight.game, sight.seen.info
    if game.masks and MASK_KEY not in info:
        try:
            with game.generators:
                mask = game.masks.of(game.agents[sight.agent], action)
        except UsageError:
            raise
        except Exception as error:
            raise _bad_value(sight, f"has no mask, as asking for it raised {error!r}") from error
    else:
        mask = action.flat_mask(on_host(info.get(MASK_KEY)))
    if len(mask) != action.logits:
        raise _breach(sight, f"has a mask of {len(mask)} entries, for {action.logits} actions")
    return mask


def _breach(sight: Sight, what: str) -> UsageError:
    return sight.game.breach(sight.game.agents[sight.agent], what)


def _bad_value(sight: Sight, what: str) -> UsageError:
    return sight.game.bad_value(sight.game.agents[sight.agent], what)


def _spaces_of(game: Game, agent: Any) -> tuple[Space, Space]:
    try:
        found = game.env.observation_space(agent), game.env.action_space(agent)
    except (TypeError, KeyError, AttributeError, NotImplementedError):
        found = None, None
    if not all(isinstance(space, Space) for space in found):
        raise game.breach(
            agent, "needs a space from the methods observation_space and action_space"
        )
    return found


def _assigned(asked: str | dict[str, str], agents: list[str], both: list[Any]) -> list[str]:
    """Each agent's policy."""
    if asked == "separate":
        return agents
    if isinstance(asked, str):
        groups = [
            [a for a, other in zip(agents, both, strict=True) if other == own] for own in both
        ]
        names = [_common_name(group) for group in groups]
        is_unique = len(set(names)) == len({group[0] for group in groups})
        return names if is_unique else [group[0] for group in groups]
    patterns = [next((p for p in asked if p == a or fnmatchcase(a, p)), None) for a in agents]
    for agent, pattern in zip(agents, patterns, strict=True):
        if pattern is None:
            raise UsageError(
                f"No pattern of policies fits the agent {agent!r}. Add one, such as '*'."
            )
    for pattern in (pattern for pattern in asked if pattern not in patterns):
        raise UsageError(
            f"The pattern {pattern!r} of policies gets none of the agents: {', '.join(agents)}. "
            "Each goes to the first pattern that fits it."
        )
    names = [asked[str(pattern)] for pattern in patterns]
    for agent, name, own in zip(agents, names, both, strict=True):
        if own != both[first := names.index(name)]:
            raise UsageError(
                f"The agents {agents[first]!r} and {agent!r} have different spaces, {both[first]} "
                f"and {own}, so they cannot share the policy {name!r}. Give each its own."
            )
    return names


def _common_name(agents: list[str]) -> str:
    stem = os.path.commonprefix(agents).rstrip("_- 0123456789")  # noqa: RUF071
    return agents[0] if len(agents) == 1 else stem or "shared"
