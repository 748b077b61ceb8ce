"""PettingZoo's two APIs as one: who must act now, and what their actions led to.

An agent is known by its place in `possible_agents`.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from ppo_mpi.base.encoding import Unstorable
from ppo_mpi.base.generators import Generators
from ppo_mpi.base.objects import packed, unpacked
from ppo_mpi.base.trees import on_host
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.infos import Numbers, numbers_in
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.codecs import MASK_KEY
from ppo_mpi.tasks.agents.masks import GameMasks
from ppo_mpi.tasks.agents.openspiel import mend_openspiel
from ppo_mpi.tasks.gym.checks import as_float
from ppo_mpi.tasks.gym.factory import EnvFactory, logging_warnings
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.restore import Unsaved
from ppo_mpi.tasks.gym.wrappers import all_layers, call_env
from ppo_mpi.tasks.restarts import Failures

# The checks that cost time cover this many of an environment's first steps.
_CHECKED_STEPS = 200
# RLlib's key among the terminations and truncations, which ends the game for everyone.
_ALL = "__all__"
_LIBRARIES = "pettingzoo.", "mpe2.", "shimmy."


class Seen(NamedTuple):
    obs: Any
    info: Mapping[str, Any]


class Left(NamedTuple):
    terminated: bool
    # Its `obs` is None if the agent was terminated and nobody needs that observation.
    last: Seen


class Outcome(NamedTuple):
    rewards: dict[int, float]
    left: dict[int, Left]
    # Of each agent that moved: the game's `info_keys`, as that step left them.
    infos: dict[int, Numbers]


class BadValue(UsageError):
    """`game` gave a value that cannot be trained on, as a simulator may that has broken down."""

    is_curable = True
    game: "Game"


class Game(ABC):
    """One environment. The episode is over when nobody is `acting`."""

    is_turn_based = False
    # Set it to get the last observation of terminated agents too.
    keeps_every_final = False
    # Set it to get these values of the movers' infos.
    info_keys: tuple[str, ...] = ()
    # Set it to have `view` kept: the result for this game after each reset and step.
    viewer: Callable[["Game"], Any] | None = None

    def __init__(self, env: Any, generators: Generators) -> None:
        """The environment's code runs only with its `generators` in use."""
        if not getattr(env, "possible_agents", None):
            raise UsageError("The environment has no possible_agents. List every agent there.")
        self.env, self.agents, self.generators = env, list(env.possible_agents), generators
        self._places = {agent: place for place, agent in enumerate(self.agents)}
        self.acting: dict[int, Seen] = {}
        self.view: Any = None
        # Those that have finished, and that the environment still lists.
        self._finished: set[Any] = set()
        self._steps, self._is_closed = 0, False
        # None for a library's game, whose seed and actions are known to decide each episode.
        self.unsaved: Unsaved | None = None
        if not all(type(layer).__module__.startswith(_LIBRARIES) for layer in all_layers(env)):
            spaces = []
            with generators, suppress(AttributeError, KeyError, TypeError):  # if a reset makes them
                spaces = [env.action_space(agent) for agent in self.agents]
            self.unsaved = Unsaved(env, generators, spaces)

    @cached_property
    def masks(self) -> GameMasks | None:
        layers = [layer for layer in all_layers(self.env) if hasattr(layer, "possible_agents")]
        return GameMasks.find(layers, self.is_turn_based)

    @property
    def is_new(self) -> bool:
        return self._steps < _CHECKED_STEPS

    def reset(self, seed: int) -> None:
        if self.unsaved:
            self.unsaved.begin()
        try:
            with self.generators:
                self._begin(self.env.reset(seed=seed))
        except TypeError as error:
            if "seed" not in str(error):
                raise
            raise UsageError(
                f"The environment's reset takes no seed ({error}). PettingZoo's API is "
                "reset(seed=None, options=None)."
            ) from error
        if not self.acting:
            raise UsageError(
                "The environment has no live agent after reset. Set its `agents` there."
            )

    def step(self, actions: dict[int, Any]) -> Outcome:
        """`actions` has one for each of `acting`."""
        self._steps += 1
        with self.generators:
            return self._step(actions)

    def call(self, call: Call) -> None:
        with self.generators:
            call_env(self.env, call)
        if self.acting and self.masks:
            self.masks.forget()

    def close(self, quietly: bool = False) -> None:
        """One that has failed may fail to close too, which must not hide the cause."""
        if not self._is_closed:
            self._is_closed = True
            with suppress(Exception) if quietly else nullcontext():
                self.env.close()

    @contextmanager
    def closed_on_failure(self) -> Iterator["Game"]:
        try:
            yield self
        except BaseException:
            self.close(quietly=True)
            raise

    def state_dict(self) -> Any:
        """What the environment last showed, which it cannot be asked for again. None if unknown."""
        acting = [
            (place, obs, {MASK_KEY: info[MASK_KEY]} if MASK_KEY in info else {})
            for place, (obs, info) in self.acting.items()
        ]
        try:
            return packed([acting, self.view, sorted(map(self._place, self._finished))])
        except Unstorable:
            return None

    def load_state_dict(self, state: Any) -> None:
        acting, self.view, finished = unpacked(state)
        self.acting = {place: Seen(obs, info) for place, obs, info in acting}
        self._finished, self._steps = {self.agents[place] for place in finished}, _CHECKED_STEPS
        if self.masks:
            self.masks.forget()

    @abstractmethod
    def observations(self) -> dict[int, Any]:
        """Of all agents that are in the game."""

    @abstractmethod
    def _begin(self, returned: Any) -> None: ...

    @abstractmethod
    def _step(self, actions: dict[int, Any]) -> Outcome: ...

    def breach(self, agent: Any, what: str) -> UsageError:
        return UsageError(f"The environment breaks PettingZoo's API: agent {agent!r} {what}.")

    def bad_value(self, agent: Any, what: str) -> BadValue:
        error = BadValue(*self.breach(agent, what).args)
        error.game = self
        return error

    def _place(self, agent: Any) -> int:
        if agent not in self._places:
            raise self.breach(agent, "is not in possible_agents. List every agent that can join")
        return self._places[agent]

    def _entry(self, table: Any, agent: Any, name: str) -> Any:
        try:
            return table[agent]
        except (KeyError, TypeError, IndexError):
            raise self.breach(
                agent, f"has no entry in the {name}. Give one for each live agent"
            ) from None

    def _ending(self, agent: Any, terminations: Any, truncations: Any) -> bool | None:
        """Whether the agent was terminated, if it has finished. Its own flags come first."""
        if _ALL not in terminations and _ALL not in truncations:
            self._entry(terminations, agent, "terminations")
            if not terminations[agent]:
                self._entry(truncations, agent, "truncations")
        for flags in (terminations, truncations) if self.is_new else ():
            if (flag := flags.get(agent)) and flag != 1:
                raise self.breach(agent, f"is terminated or truncated by {flag!r}. Give a bool")
        for key in agent, _ALL:
            if terminations.get(key) or truncations.get(key):
                return bool(terminations.get(key))
        return None

    def _rewards(self, table: Any) -> dict[int, float]:
        rewards = {}
        for agent, given in table.items():
            if agent == _ALL:
                continue
            try:
                reward = as_float(given)
            except (TypeError, ValueError, RuntimeError):
                reward = math.nan
            if not math.isfinite(reward):
                raise self.bad_value(agent, f"got the reward {given!r}. Give it one finite number")
            rewards[self._place(agent)] = reward
        return rewards

    def _infos(self, movers: Iterable[int], infos: Mapping[Any, Any]) -> dict[int, Numbers]:
        keys = self.info_keys
        return {place: numbers_in(infos.get(self.agents[place], {}), keys) for place in movers}

    def _look(self) -> None:
        if self.masks:
            self.masks.forget()
        self.view = self.viewer(self) if self.viewer else None


class ParallelGame(Game):
    def observations(self) -> dict[int, Any]:
        return {self._place(agent): obs for agent, obs in self._obs.items()}

    def _begin(self, returned: Any) -> None:
        obs, infos = _dicts(returned, "reset", "observations", "infos")
        self._obs, self._finished = on_host(obs), set()
        self._find_acting(infos)

    def _step(self, actions: dict[int, Any]) -> Outcome:
        returned = self.env.step({self.agents[place]: action for place, action in actions.items()})
        names = "observations", "rewards", "terminations", "truncations", "infos"
        seen, rewards, terminations, truncations, infos = _dicts(returned, "step", *names)
        self._obs, live, left = on_host(seen), self.env.agents, {}
        for place in actions:
            agent = self.agents[place]
            self._entry(rewards, agent, "rewards")
            if (terminated := self._ending(agent, terminations, truncations)) is not None:
                is_needed = self.keeps_every_final or not terminated
                obs = self._entry(self._obs, agent, "observations") if is_needed else None
                left[place] = Left(terminated, Seen(obs, infos.get(agent, {})))
                self._finished.add(agent)
            elif agent not in live:
                raise self.breach(agent, "left `agents`, but was neither terminated nor truncated")
        self._finished.intersection_update(live)  # one that has gone may join again
        if _is_over(terminations, truncations):
            self._finished.update(live)
        self._find_acting(infos)
        told = self._infos(actions, infos) if self.info_keys else {}
        return Outcome(self._rewards(rewards), left, told)

    def _find_acting(self, infos: Mapping[Any, Any]) -> None:
        self.acting = {
            self._place(agent): Seen(
                self._entry(self._obs, agent, "observations"), infos.get(agent, {})
            )
            for agent in self.env.agents
            if agent not in self._finished
        }
        self._look()


class TurnBasedGame(Game):
    """Rewards come from `env.rewards`, which covers one step. `last()` only checks them."""

    is_turn_based = True

    def __init__(self, env: Any, generators: Generators) -> None:
        super().__init__(env, generators)
        # What `last()` may be telling. Each of these leaves no doubt that `rewards` is right.
        self._last_tells = {"since its move", "since the reset", "nothing"}

    def observations(self) -> dict[int, Any]:
        return {self._place(agent): self._seen(agent).obs for agent in self.env.agents}

    def _begin(self, returned: Any) -> None:
        self._since_move: dict[int, float] = {}
        self._since_reset: Counter[int] = Counter()
        self._look()
        self._find_acting()

    def _step(self, actions: dict[int, Any]) -> Outcome:
        ((place, action),) = actions.items()
        env = self.env
        before = list(env.agents)
        env.step(action)
        rewards = self._rewards(env.rewards)
        told = self._infos(actions, env.infos) if self.info_keys else {}
        if self.is_new:
            self._check_rewards(place, rewards)
        self._look()
        live, left = env.agents, {}
        for agent in (agent for agent in before if agent not in live):
            if not any(flags.get(key) for flags in self._flags for key in (agent, _ALL)):
                raise self.breach(agent, "left `agents`, but was neither terminated nor truncated")
            left[self._places[agent]] = self._left(agent)
        return Outcome(rewards, left | self._find_acting(), told)

    def _find_acting(self) -> dict[int, Left]:
        """A finished agent is selected once more, and must be stepped with None."""
        env, left = self.env, dict[int, Left]()
        self.acting = {}
        while live := env.agents:
            if _is_over(*self._flags):
                return left | {self._place(agent): self._left(agent) for agent in live}
            agent = env.agent_selection
            place = self._place(agent)
            if agent not in live:
                raise self.breach(agent, "is selected, but is not in `agents`")
            if self._ending(agent, *self._flags) is None:
                self.acting = {place: self._seen(agent)}
                break
            left[place] = self._left(agent)
            env.step(None)
            # A wrapper that plays several games in a row brings it back at once.
            self._since_move.pop(place, None)
            del self._since_reset[place]
            if agent in env.agents and self._ending(agent, *self._flags) is not None:
                raise self.breach(
                    agent, "has finished, but step(None) did not remove it. Call _was_dead_step"
                )
        return left

    @property
    def _flags(self) -> tuple[Any, Any]:
        return self.env.terminations, self.env.truncations

    def _left(self, agent: Any) -> Left:
        terminated = bool(self._ending(agent, *self._flags))
        return Left(terminated, self._seen(agent, self.keeps_every_final or not terminated))

    def _seen(self, agent: Any, observes: bool = True) -> Seen:
        obs = self.env.observe(agent) if observes else None
        return Seen(on_host(obs), self.env.infos.get(agent, {}))

    def _check_rewards(self, mover: int, rewards: dict[int, float]) -> None:
        """Against what `last()` tells the agent that is up next."""
        self._since_move[mover] = 0.0
        self._since_reset.update(rewards)
        for other in rewards.keys() & self._since_move.keys():
            self._since_move[other] += rewards[other]
        agent = self.env.agent_selection
        told = getattr(self.env, "_cumulative_rewards", {}).get(agent)
        if told is None or (place := self._places.get(agent, -1)) not in self._since_move:
            return
        told, summed = as_float(told), self._since_move[place]
        sums = {"since its move": summed, "since the reset": self._since_reset[place], "nothing": 0}
        self._last_tells &= {k for k, v in sums.items() if abs(v - told) <= 1e-4 * (1 + abs(v))}
        if not self._last_tells:
            raise self.breach(
                agent,
                f"gets {told:g} from last(), but `rewards` gave it {summed:g} since its move, and "
                "either may be meant. In each step, set all of `rewards`, zero the mover's "
                "_cumulative_rewards, and then call _accumulate_rewards",
            )


def first_game(make: Callable[[int], Game], seeds: Seeds, config: Config) -> Game:
    """One that has been reset, to show its agents and spaces."""

    def begin(failures: int) -> Game:
        with make(seed := seeds.after(failures).of(0)).closed_on_failure() as game:
            game.reset(seed)
            return game

    return Failures(config.env_restarts).retry(begin, 0, 0)


class GameFactory:
    def __init__(self, config: Config, **more_kwargs: Any) -> None:
        with Generators(0):  # for what the user's modules draw as they are imported
            self._factory = EnvFactory(config, **more_kwargs)
        self._made: WeakValueDictionary[int, Game] = WeakValueDictionary()

    def __call__(self, seed: int) -> Game:
        with (generators := Generators(seed)), logging_warnings():
            env = self._factory.make_for_agents()
        if id(env.unwrapped) in self._made:
            raise UsageError(
                f"env={self._factory.name} returned the same object twice, so several games would "
                "step one environment. Make it return a new one on each call."
            )
        mend_openspiel(env.unwrapped)
        if type(env).__name__ == "turn_based_aec_to_parallel_wrapper":
            env = env.aec_env  # it asks all agents for a move, and plays only one of them
        is_parallel = isinstance(env, sys.modules["pettingzoo"].ParallelEnv)
        game = (ParallelGame if is_parallel else TurnBasedGame)(env, generators)
        self._made[id(env.unwrapped)] = game
        return game


def _is_over(terminations: Any, truncations: Any) -> bool:
    return bool(terminations.get(_ALL) or truncations.get(_ALL))


def _dicts(returned: Any, method: str, *names: str) -> Any:
    is_whole = isinstance(returned, tuple) and len(returned) == len(names)
    if not (is_whole and all(isinstance(part, (dict, Mapping)) for part in returned)):
        parts = returned if isinstance(returned, tuple) else [returned]
        found = ", ".join(type(part).__name__ for part in parts)
        raise UsageError(
            f"The environment breaks PettingZoo's API: {method} returned ({found}). It must "
            f"return ({', '.join(names)}), each a dict by agent."
        )
    return returned
