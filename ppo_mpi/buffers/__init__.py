"""Replay buffers."""

from ppo_mpi.buffers.metrics import merge_reports
from ppo_mpi.buffers.replay import ReplayBuffer

__all__ = ["ReplayBuffer", "merge_reports"]
