"""One shard's rollout, and the interface of whatever collects it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppo_mpi.base.moments import Moments, merge_moments
from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.learn.state import WINDOW, Call, Episode
from ppo_mpi.nets.backend import Actor
from ppo_mpi.nets.observations import ObservationCodec, Observations
from ppo_mpi.parallel.world import World


class Report(NamedTuple):
    """What every rank learns about the shards' rollouts."""

    env_steps: int
    episodes: list[Episode]
    returns: Moments = Moments()
    observations: Moments = Moments()
    # The sum of each term of `extra_reward`.
    reward_terms: dict[str, float] | None = None
    # Anything else that the task wants from all shards. `+` joins two shards'.
    extra: Any = None
    # Of this policy. With one agent, they are the env steps.
    samples: int = 0


def merged_report(reports: Sequence[Report]) -> Report:
    """Of the episodes, only the latest are kept."""
    steps, episodes, returns, observations, terms, extras, samples = zip(*reports, strict=True)
    term_sums: dict[str, float] = {}
    for name, total in (item for sums in terms if sums for item in sums.items()):
        term_sums[name] = term_sums.get(name, 0.0) + total
    return Report(
        sum(steps),
        sorted(chain(*episodes))[-WINDOW:],
        merge_moments(returns),
        merge_moments(observations),
        term_sums,
        None if extras[0] is None else sum(extras[1:], extras[0]),
        sum(samples),
    )


def reduced_report(rollouts: Sequence["Rollout"], world: World, shards: int) -> tuple[Report, int]:
    """Collective. The report over all shards, and how many episodes ended."""

    def merged(parts: list[tuple[Report, int]]) -> tuple[Report, int]:
        reports, finished = zip(*parts, strict=True)
        return merged_report(reports), sum(finished)

    own = [(merged_report([r.report]), len(r.report.episodes)) for r in rollouts]
    return world.reduce_shards(own, shards, merged)


class Tails(NamedTuple):
    """Steps whose next observation is not the next row's, that observation, and who values it."""

    actor: Actor
    rows: np.ndarray
    obs: Observations

    def next_values(
        self,
        value: np.ndarray,
        memory: np.ndarray | None = None,
        key: int = 0,
        parts: Sequence[Any] = (slice(None),),
    ) -> np.ndarray:
        """The value of the observation after each step: the next row's, unless the step is cut.

        Each of `parts` indexes tails that go through the network together.
        """
        following = np.append(value, np.float32(0))[1:]
        for part in parts:
            if len(rows := self.rows[part]):
                obs, state = tree_map(itemgetter(part), (self.obs, memory))
                following[rows] = self.actor.act(obs, None, state, key).value
        return following


@dataclass
class Rollout:
    """`steps` is flat: all of the first environment's steps, then the second's, and so on.

    It holds obs, action, logp, value, next_value, reward, terminated, done, `cut` (the next row
    does not follow from this one), `first` (an episode starts here) and, where some rows are
    padding or resets, `valid`.
    """

    steps: Tree
    report: Report
    # Environments, and the steps of each without the padding to whole rows.
    shape: tuple[int, int]
    # Steps in one training row. None makes each step a row; sequences also get `context`, which
    # has one entry a row, such as the memory that the sequence starts from.
    row_steps: int | None = None
    context: Tree = field(default_factory=dict)
    tails: Tails | None = None
    codec: ObservationCodec | None = None
    seconds_in_env: float = 0.0
    # Whose it is, where a run has several policies.
    policy: str = ""

    def next_obs(self) -> Observations:
        """The observation after each step. After a terminated one it is right only if a hook
        had the environments keep it."""
        if "next_obs" in self.steps:
            return self.steps["next_obs"]
        assert self.tails
        following = {name: np.roll(self.steps["obs"][name], -1, 0) for name in self.tails.obs}
        for name, obs in self.tails.obs.items():
            following[name][self.tails.rows] = obs
        return following

    def reassess(self) -> np.ndarray:
        """Give the steps the present network's values. Returns its log-probabilities."""
        steps = self.steps
        assert self.tails
        logp, steps["value"] = self.tails.actor.score(steps["obs"], steps["action"])
        steps["next_value"] = self.tails.next_values(steps["value"])
        if "valid" in steps:  # padding must add nothing to a hook's sum over the steps
            for name in "value", "next_value":
                steps[name] = np.where(steps["valid"], steps[name], np.float32(0))
        if "ratio" in steps:
            steps["ratio"] = np.exp(np.minimum(logp - steps["logp"], 0))
        return logp


class Collector(Protocol):
    """The source of the rollouts of consecutive shards. Each list has an entry for each shard."""

    @property
    def shards(self) -> range: ...

    def collect(self, num_envs: int, steps: int) -> list[Rollout]:
        """`num_envs` counts over all of the run's shards, and may have changed.

        With several policies, each shard gives one rollout for each.
        """

    def call(self, call: Call) -> None: ...

    def state_dicts(self) -> list[dict[str, Any]]:
        """They do not depend on which shards are collected together."""

    def load_state_dicts(self, states: Sequence[dict[str, Any]]) -> None: ...


def envs_of(shards: range, all_shards: int, num_envs: int) -> list[int]:
    """Ascending, so they come and go at the end, and the j-th of m shards has those at `[j::m]`."""
    return sorted(index for shard in shards for index in range(shard, num_envs, all_shards))
