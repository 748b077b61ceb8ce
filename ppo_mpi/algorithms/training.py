"""A run's policies, each with its own algorithm and learner, trained side by side."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ppo_mpi.algorithms.interface import Context, EpochData, Phase
from ppo_mpi.algorithms.learner import Learner
from ppo_mpi.algorithms.ppg import Ppg
from ppo_mpi.algorithms.ppo import Ppo
from ppo_mpi.algorithms.replay import ReplayPpo
from ppo_mpi.algorithms.staleness import PolicyHistory
from ppo_mpi.functional.moments import merge_moments
from ppo_mpi.metrics.kinds import merge_metrics, merge_reports
from ppo_mpi.metrics.policies import by_policy, joined_rows
from ppo_mpi.parallel.sums import ShardSum
from ppo_mpi.tasks.rollout import Report, Rollout

Row = dict[str, Any]


class Member:
    """One policy, and all that trains it."""

    def __init__(self, context: Context, summed: ShardSum) -> None:
        config, self.policy = context.config, context.policy
        kind = (
            Ppg
            if config.has_auxiliary_phase
            else ReplayPpo
            if config.replay_iterations > 1
            else Ppo
        )
        self.algorithm, self.history = kind(context), PolicyHistory(context)
        self.learner = Learner(context, summed)
        self.phases: Iterator[Phase] = iter(())
        self._phase: Phase = iter(())

    def next_epoch(self) -> EpochData | None:
        while (epoch := next(self._phase, None)) is None:
            if (phase := next(self.phases, None)) is None:
                return None
            self._phase = phase
        return epoch

    def train(self, epoch: EpochData, after_step: Callable[[], object] | None) -> Row:
        row, kl_stop = self.learner.train(epoch, after_step)
        if kl_stop:
            self._phase = iter(())
        return row

    def state_dict(self) -> Row:
        return self.policy.state_dict() | {"history": self.history.entries.copy()}

    def shard_state(self, position: int) -> Row:
        shuffle = self.learner.shuffles[position].bit_generator.state
        return {"shuffle": shuffle, "algorithm": self.algorithm.shard_state(position)}


class Training:
    """Most runs have one policy. In a checkpoint, any after the first stand under "policies"."""

    def __init__(self, contexts: Sequence[Context], summed: Callable[[Context], ShardSum]) -> None:
        self._context = contexts[0]
        self.members = {context.name: Member(context, summed(context)) for context in contexts}

    @property
    def cut_short(self) -> bool:
        """Whether max_grad_steps ended an iteration before its last minibatch."""
        return any(member.learner.cut_short for member in self.members.values())

    @contextmanager
    def behaviour_policies(self) -> Iterator[None]:
        with ExitStack() as stack:
            for member in self.members.values():
                stack.enter_context(member.history.behaviour_policy())
            yield

    def epochs(
        self, rollouts: Sequence[Rollout], reports: Mapping[str, Report]
    ) -> Iterator[dict[str, EpochData]]:
        """For each epoch, the data of the policies that still train in this iteration."""
        for name, member in self.members.items():
            member.policy.returns = merge_moments([member.policy.returns, reports[name].returns])
            member.phases = member.algorithm.phases([r for r in rollouts if r.policy == name])
        while due := {n: e for n, member in self.members.items() if (e := member.next_epoch())}:
            yield due

    def may_go_on(self) -> bool:
        """Whether the iteration can have another epoch."""
        return all(member.learner.may_go_on() for member in self.members.values())

    def train(self, due: Mapping[str, EpochData], after_step: Callable[[], object] | None) -> Row:
        """One epoch under the present plan. Returns its row of epochs.jsonl."""
        self._context.state.epoch += 1
        rows = {
            n: self.members[n].train(data, after_step)
            for n, data in due.items()
            if self.may_go_on()
        }
        return joined_rows(rows) | (by_policy(rows) if len(self.members) > 1 else {})

    def end_iteration(self, reports: Mapping[str, Report]) -> Row:
        """Collective. Returns columns for the metrics row."""
        world, shards = self._context.world, self._context.config.shards
        rows, buffers = {}, {}
        for name, member in self.members.items():
            policy, report = member.policy, reports[name]
            # Only now, so that every epoch scored the data as it was collected.
            policy.set_observations(merge_moments([policy.observations, report.observations]))
            member.learner.step_size.end_iteration()
            rows[name] = {
                **{
                    term: total / max(1, report.samples)
                    for term, total in (report.reward_terms or {}).items()
                },
                "lr": member.learner.step_size.latest,
                "batch_size": member.learner.measured_batch_size,
                "explained_variance": member.algorithm.explained_variance,
                "noise_scale": policy.noise.scale,
            }
            if own := member.algorithm.report():
                buffers[name] = world.reduce_shards(own, shards, merge_metrics)
        weights = {name: report.samples for name, report in reports.items()}
        row = joined_rows(rows, weights) | merge_reports(list(buffers.values()))
        if len(rows) > 1:
            row |= by_policy(rows) | by_policy({n: merge_reports([b]) for n, b in buffers.items()})
        return row

    def state_dict(self) -> Row:
        return self._joined([member.state_dict() for member in self.members.values()])

    def load_state_dict(self, saved: Row) -> None:
        for member, own in self._members_with(saved):
            member.policy.load_state_dict(own)
            member.history.entries = own["history"]

    def shard_state(self, position: int) -> Row:
        return self._joined([member.shard_state(position) for member in self.members.values()])

    def load_shard_state(self, position: int, saved: Row) -> None:
        for member, own in self._members_with(saved):
            member.learner.shuffles[position].bit_generator.state = own["shuffle"]
            member.algorithm.load_shard_state(position, own["algorithm"])

    def _members_with(self, saved: Row) -> list[tuple[Member, Row]]:
        """Each member, and its part of a saved state."""
        parts = [saved, *saved.get("policies", {}).values()]
        return list(zip(self.members.values(), parts, strict=True))

    def _joined(self, parts: list[Row]) -> Row:
        others = dict(list(zip(self.members, parts, strict=True))[1:])
        return parts[0] | ({"policies": others} if others else {})
