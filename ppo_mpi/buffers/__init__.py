"""Replay buffers."""

from ppo_mpi.buffers.replay import ReplayBuffer
from ppo_mpi.metrics.kinds import merge_reports

__all__ = ["ReplayBuffer", "merge_reports"]
