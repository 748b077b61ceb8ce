"""From played steps to each shard's rollout.

A task's `Collector` plays, and lays the steps out as `Tracks`. `build_rollouts` does the rest, for
every kind of task: it cuts the episodes, bootstraps, finishes the rewards and fills in the report.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppo_mpi.base.moments import Moments, merge_moments, moments_of_parts
from ppo_mpi.base.trees import Tree, dealt, spans_of, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.learn.advantages import running_returns
from ppo_mpi.learn.infos import Shapes, merged_shapes
from ppo_mpi.learn.state import WINDOW, Call, Episode
from ppo_mpi.nets.backend import Actor, Trainable
from ppo_mpi.nets.codecs import ObservationCodec, Observations
from ppo_mpi.parallel.world import World

NOT_RESTORED = (
    "An environment cannot be restored, because {}. "
    "It begins a new episode, so this resume is not exact."
)


class Signs(NamedTuple):
    """Of a task that cannot be learned."""

    # The range of the rewards.
    low: float = np.inf
    high: float = -np.inf
    varies: bool = False  # any observation
    # For each column of the actions, how many lie beyond ±1.
    beyond_bounds: Any = 0


_NO_SIGNS = Signs()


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
    signs: Signs = _NO_SIGNS
    # Of the per-step info values that came up.
    info_shapes: Shapes | None = None


class Tails(NamedTuple):
    """Steps whose next observation is not the next row's, that observation, and who values it."""

    actor: Actor
    # Places among the flat steps.
    rows: np.ndarray
    obs: Observations
    memory: np.ndarray | None = None

    def next_values(
        self, value: np.ndarray, key: int = 0, parts: Sequence[Any] = (slice(None),)
    ) -> np.ndarray:
        """The value of the observation after each step: the next row's, but for the tails.

        Each of `parts` indexes tails that go through the network together.
        """
        following = _shifted(value)
        for part in parts:
            if len(rows := self.rows[part]):
                obs, memory = tree_map(itemgetter(part), (self.obs, self.memory))
                following[rows] = self.actor.act(obs, None, memory, key).value
        return following


@dataclass
class Tracks:
    """What was played. A track is the steps of one environment, agent or completion, in order.

    Arrays are [tracks, steps, ...], and the j-th of m `shards` has the tracks at `[j::m]`. A
    simulator's observations and actions may be tensors on its GPU.
    """

    shards: range
    # For each shard, what the collector counted: the env steps, the episodes, and any `extra`.
    reports: list[Report]
    # obs, action, logp, value, reward and terminated. Any other field reaches the loss, but for
    # `info`, which has an array for each of `step_info_keys` that came up.
    steps: Tree
    truncated: np.ndarray
    # False for padding, and for a step that an environment spent on its reset.
    valid: np.ndarray
    # Steps in a track, without the padding to whole rows.
    length: int
    # [tracks]: whether the first step goes on with an episode of the last rollout.
    under_way: np.ndarray
    # [tracks]: the running return so far, which `build_rollouts` moves on in place. None where
    # whole episodes are scored, as text is: the rewards and reports are then final.
    discounted: np.ndarray | None = None
    # None if no step bootstraps. `key` seeds the network that values them.
    tails: Tails | None = None
    key: int = 0
    # Whether a step that is not real can be `first`, as an environment's is, whose memory is reset
    # there. No loss reads such a step, but torch batches its memory by episode, so the bits differ.
    resets_when_idle: bool = False
    # The rest are as in Rollout, with `context` [tracks, rows, ...].
    row_steps: int | None = None
    context: Tree = field(default_factory=dict)
    codec: ObservationCodec | None = None
    seconds_in_env: float = 0.0
    policy: str = ""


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
    # Most runs never ask for the tails again, so they are found only on demand.
    find_tails: Callable[[], Tails] | None = None
    codec: ObservationCodec | None = None
    seconds_in_env: float = 0.0
    # Whose it is, where a run has several policies.
    policy: str = ""

    @property
    def size(self) -> int:
        """Its steps, with any padding."""
        return len(self.steps["cut"])

    @cached_property
    def tails(self) -> Tails:
        assert self.find_tails
        return self.find_tails()

    def next_obs(self) -> Observations:
        """The observation after each step. After a terminated one it is right only if a hook
        had the environments keep it."""
        if "next_obs" in self.steps:
            return self.steps["next_obs"]
        following = {name: np.roll(self.steps["obs"][name], -1, 0) for name in self.tails.obs}
        for name, obs in self.tails.obs.items():
            following[name][self.tails.rows] = obs
        return following

    def reassess(self) -> np.ndarray:
        """Give the steps the present network's values. Returns its log-probabilities."""
        steps = self.steps
        logp, steps["value"] = self.tails.actor.score(steps["obs"], steps["action"])
        steps["next_value"] = self.tails.next_values(steps["value"])
        if "valid" in steps:  # padding must add nothing to a hook's sum over the steps
            for name in "value", "next_value":
                steps[name] = np.where(steps["valid"], steps[name], np.float32(0))
        if "ratio" in steps:
            steps["ratio"] = np.exp(np.minimum(logp - steps["logp"], 0))
        return logp

    def all_values(self, backend: Trainable) -> tuple[np.ndarray, np.ndarray]:
        """A critic's several outputs, [steps, outputs]: at each step, and after it."""

        def found(obs: Observations, first: np.ndarray, memory: Any, length: int) -> np.ndarray:
            rows = {"obs": obs, "target": first}  # which gives the shape
            if memory is not None:
                rows = in_rows_of(length, rows | {"first": first}) | {"memory": memory}
            values = backend.infer(rows, "values")["values"]
            return values.reshape(-1, values.shape[-1])

        steps, tails = self.steps, self.tails
        first = steps["first" if self.row_steps else "cut"]
        values = found(steps["obs"], first, self.context.get("memory"), self.row_steps or 1)
        following = np.concatenate([values[1:], np.zeros_like(values[:1])])
        if len(tails.rows):
            following[tails.rows] = found(
                tails.obs, np.zeros(len(tails.rows), bool), tails.memory, 1
            )
        if "valid" in steps:
            values[~steps["valid"]] = following[~steps["valid"]] = 0
        return values, following


def in_rows_of(length: int, steps: Tree) -> Tree:
    return tree_map(lambda array: array.reshape(-1, length, *array.shape[1:]), steps)


def revaluing(rollouts: Sequence[Rollout], backend: Trainable, outputs: int) -> Callable[[], None]:
    """A function that gives the steps the values of the network as it then is.

    Acting records only a critic's first output. With more `outputs`, this adds them all.
    """

    @cache
    def layout() -> tuple[Observations, np.ndarray, np.ndarray]:
        """All steps' and tails' observations; and for each step, the rows of its two values."""
        spans = spans_of(rollout.size for rollout in rollouts)
        tails = [rollout.tails for rollout in rollouts]
        seen = [rollout.steps["obs"] for rollout in rollouts] + [own.obs for own in tails]
        vectors, count = np.concatenate([obs["vector"] for obs in seen]), spans[-1].stop
        present, following, zero = np.arange(count), np.arange(1, count + 1), len(vectors)
        following[[span.stop - 1 for span in spans if span.start < span.stop]] = zero
        ends = [own.rows + span.start for own, span in zip(tails, spans, strict=True)]
        following[np.concatenate(ends)] = np.arange(count, zero)
        if (real := real_steps(rollouts)) is not None:
            present[~real] = following[~real] = zero
        return {"vector": vectors}, present, following

    def revalue() -> None:
        first, name = rollouts[0], "value" if outputs == 1 else "values"
        # In torch a row's bits depend on the batch around it, and replay needs the policy too.
        if first.tails.actor.is_compiled and not ("ratio" in first.steps or first.row_steps):
            obs, present, following = layout()
            found = backend.infer({"obs": obs}, name)[name]
            found = np.concatenate([found, np.zeros((1, *found.shape[1:]), np.float32)])
            deal(rollouts, **{name: found[present], f"next_{name}": found[following]})
        else:
            for rollout in rollouts:
                if outputs == 1 or "ratio" in rollout.steps:
                    rollout.reassess()
                if outputs > 1:
                    pair = rollout.all_values(backend)
                    rollout.steps["values"], rollout.steps["next_values"] = pair
        for steps in (rollout.steps for rollout in rollouts if outputs > 1):
            steps |= {name: steps[f"{name}s"][:, 0].copy() for name in ("value", "next_value")}

    return revalue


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


# Takes a rollout and its shard. Returns the named terms of `extra_reward`, flat like the steps.
ExtraRewards = Callable[[Rollout, int], dict[str, np.ndarray]]


def build_rollouts(
    tracks: Tracks, plan: Config, extra_rewards: ExtraRewards | None = None
) -> list[Rollout]:
    """One for each of the tracks' shards, with the bits that it would have alone."""
    count, valid, all_real = len(tracks.shards), tracks.valid, tracks.valid.all()
    fields = tracks.steps | _episode_marks(tracks) | {"next_value": _next_values(tracks)}
    # From here on the tracks lie shard by shard.
    owned = [range(position, len(valid), count) for position in range(count)]
    order = slice(None) if count == 1 else np.array([track for own in owned for track in own], int)
    whole, real = _flat(fields, order), None if all_real else valid[order].ravel()
    spans = spans_of(len(own) * valid.shape[1] for own in owned)
    steps, context = dealt(whole, spans), tracks.context
    tails, rollouts = tracks.tails, []
    for position, span in enumerate(spans):
        rollout = Rollout(
            steps=steps[position],
            report=tracks.reports[position],
            shape=(len(owned[position]), tracks.length),
            row_steps=tracks.row_steps,
            context=context and _flat(context, slice(position, None, count)),
            find_tails=tails and partial(_dealt_tails, tails, valid.shape[1], position, count),
            codec=tracks.codec,
            seconds_in_env=tracks.seconds_in_env / count,
            policy=tracks.policy,
        )
        if real is not None and not real[span].all():
            rollout.steps["valid"] = real[span]
        rollouts.append(rollout)
    if tracks.discounted is not None:
        each = zip(rollouts, tracks.shards, strict=True)
        terms = [extra_rewards(*pair) if extra_rewards else {} for pair in each]
        discounted = tracks.discounted[order]
        _finish(rollouts, whole | {"valid": real}, terms, discounted, plan)
        tracks.discounted[order] = discounted
    return rollouts


def joined(rollouts: Sequence[Rollout], name: str) -> np.ndarray:
    """A field of consecutive shards, end to end."""
    parts = [rollout.steps[name] for rollout in rollouts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def real_steps(rollouts: Sequence[Rollout]) -> np.ndarray | None:
    """`valid`, end to end. None if all steps are real."""
    if not any("valid" in rollout.steps for rollout in rollouts):
        return None
    steps = (rollout.steps for rollout in rollouts)
    return np.concatenate([own.get("valid", np.ones_like(own["cut"])) for own in steps])


def deal(rollouts: Sequence[Rollout], **fields: np.ndarray) -> None:
    """The inverse of `joined`."""
    for rollout, span in zip(rollouts, spans_of(own.size for own in rollouts), strict=True):
        for name, array in fields.items():
            rollout.steps[name] = array[span]


def _episode_marks(tracks: Tracks) -> Tree:
    """`done`, `cut` and `first`."""
    done = tracks.steps["terminated"] | tracks.truncated
    going_on = tracks.valid & ~done
    cut, first = ~going_on, np.empty_like(done)
    cut[:, :-1] |= ~tracks.valid[:, 1:]
    cut[:, -1] = True
    first[:, 0], first[:, 1:] = ~tracks.under_way, ~going_on[:, :-1]
    if not tracks.resets_when_idle:
        first &= tracks.valid
    return {"done": done, "cut": cut, "first": first}


def _next_values(tracks: Tracks) -> np.ndarray:
    tails, count, value = tracks.tails, len(tracks.shards), tracks.steps["value"]
    if tails is None:
        following = _shifted(value)
    elif count == 1 or tails.actor.is_compiled:
        following = tails.next_values(value, tracks.key)
    else:  # in torch, a row's bits depend on the batch around it
        owners = tails.rows // value.shape[1] % count
        following = tails.next_values(value, tracks.key, [owners == j for j in range(count)])
    following = following.reshape(value.shape)
    following[:, -1] *= tracks.valid[:, -1]  # or padding would show the next track's first value
    return following


def _shifted(value: np.ndarray) -> np.ndarray:
    """Flat, with each step's place holding the next one's value."""
    return np.append(value, np.float32(0))[1:]


def _flat(steps: Any, tracks: Any) -> Any:
    """Those tracks of arrays [tracks, steps, ...], end to end and contiguous."""
    if isinstance(steps, dict):
        return {name: _flat(child, tracks) for name, child in steps.items()}
    chosen = np.ascontiguousarray(steps[tracks]) if isinstance(steps, np.ndarray) else steps[tracks]
    return chosen.reshape(-1, *steps.shape[2:])


def _dealt_tails(tails: Tails, length: int, position: int, shards: int) -> Tails:
    """One shard's part of the tails of tracks that have `length` steps."""
    track, step = np.divmod(tails.rows, length)
    own = track % shards == position
    obs, memory = tree_map(itemgetter(own), (tails.obs, tails.memory))
    return Tails(tails.actor, (track // shards * length + step)[own], obs, memory)


def _finish(
    rollouts: list[Rollout],
    whole: Tree,
    terms: list[dict[str, np.ndarray]],
    discounted: np.ndarray,
    plan: Config,
) -> None:
    """Clip the environment's reward, add the extra terms, and report on the real steps."""
    real, lengths = whole["valid"], [rollout.size for rollout in rollouts]
    if plan.clip_reward:
        deal(rollouts, reward=whole["reward"].clip(-plan.clip_reward, plan.clip_reward))
    for rollout, own in zip(rollouts, terms, strict=True):
        rollout.steps["reward"] = sum(own.values(), rollout.steps["reward"])
    whole["reward"] = joined(rollouts, "reward")
    returns = observations = [Moments()] * len(rollouts)
    if plan.normalize_reward:
        returns = moments_of_parts(_running_returns(whole, discounted, plan.gamma), lengths, real)
    if plan.normalize_obs and "vector" in whole["obs"]:
        observations = moments_of_parts(whole["obs"]["vector"], lengths, real)
    # These merge alike in any grouping, so the first shard speaks for all.
    signs = _signs(rollouts, whole)
    shapes = {key: array.shape[1:] for key, array in whole.get("info", {}).items()}
    for n, rollout in enumerate(rollouts):
        sums = {name: float(term.sum()) for name, term in terms[n].items()} or None
        samples = int(rollout.steps["valid"].sum()) if "valid" in rollout.steps else lengths[n]
        rollout.report = rollout.report._replace(
            returns=returns[n],
            observations=observations[n],
            reward_terms=sums,
            samples=samples,
            signs=_NO_SIGNS if n else signs,
            info_shapes=None if n else shapes,
        )


def _signs(rollouts: list[Rollout], whole: Tree) -> Signs:
    real = slice(None) if whole["valid"] is None else whole["valid"]
    if not len(reward := whole["reward"][real]):
        return Signs()
    seen = (own.steps for own in rollouts if np.any(own.steps.get("valid", own.size)))
    if not isinstance(whole["action"], np.ndarray):  # a simulator's, which have no bounds
        varies = any((obs != obs[:1]).any() for obs in whole["obs"].values())
        return Signs(float(reward.min()), float(reward.max()), varies)
    # The first two rows nearly always settle it, which spares a pass over images.
    varies = any(
        (obs[:2] != obs[0]).any() or (obs != obs[0]).any()
        for steps in seen
        for obs in steps["obs"].values()
    )
    beyond = (abs(whole["action"][real]) > 1).sum(axis=0)
    return Signs(float(reward.min()), float(reward.max()), varies, beyond)


def _running_returns(whole: Tree, discounted: np.ndarray, gamma: float) -> np.ndarray:
    """Flat. Their deviation scales the rewards. `discounted` moves on to each track's last."""
    reward, first = (whole[name].reshape(len(discounted), -1) for name in ("reward", "first"))
    running = running_returns(reward, first, discounted, gamma)
    last_real: Any = -1
    if whole["valid"] is not None:
        last_real -= whole["valid"].reshape(running.shape)[:, ::-1].argmax(axis=1)
    discounted[:] = running[np.arange(len(running)), last_real]
    return running.ravel()


def merged_report(reports: Sequence[Report]) -> Report:
    """Of the episodes, only the latest are kept."""
    parts = zip(*reports, strict=True)
    steps, episodes, returns, observations, terms, extras, samples, signs, shapes = parts
    lows, highs, varies, beyond = zip(*signs, strict=True)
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
        Signs(min(lows), max(highs), any(varies), sum(beyond)),
        merged_shapes(filter(None, shapes)),
    )


def reduced_report(rollouts: Sequence[Rollout], world: World, shards: int) -> tuple[Report, int]:
    """Collective. The report over all shards, and how many episodes ended."""

    def merged(parts: list[tuple[Report, int]]) -> tuple[Report, int]:
        reports, finished = zip(*parts, strict=True)
        return merged_report(reports), sum(finished)

    own = [(rollout.report, len(rollout.report.episodes)) for rollout in rollouts]
    own[0] = merged(own[:1])  # it may be the only one
    return world.reduce_shards(own, shards, merged)
