"""Watch what reaches the loss, and work it out again without the product's maths."""

from dataclasses import dataclass

import numpy as np

from ppo_mpi import Trainer
from tests.support.gradients import share_by_share
from tests.support.runs import assert_same_run, tiny


@dataclass
class Share:
    """One shard's part of one gradient step."""

    rows: dict
    tensors: dict
    sums: dict
    # Gradient steps taken before it.
    step: int


def watch_shares(monkeypatch, backend="fused"):
    """A list that gets every Share. The noise estimate's second pass over one is left out."""
    if backend == "fused":
        from ppo_mpi.kernels.backend import FusedBackend as Backend

        share_by_share(monkeypatch)
    else:
        from ppo_mpi.nets.torch_backend import TorchBackend as Backend
    gradient, shares, keys = Backend.gradient, [], set()

    def watched(self, rows, objective, out, key):
        weight, sums = gradient(self, rows, objective, out, key)
        if key not in keys:
            keys.add(key)
            flat = {name: part for name, part in rows.items() if name != "obs"} | rows["obs"]
            flat = {name: np.asarray(part, np.float64) for name, part in flat.items()}
            shares.append(Share(flat, copied(self.tensors()), sums, key % 2**31))
        return weight, sums

    monkeypatch.setattr(Backend, "gradient", watched)
    return shares


def copied(tensors):
    return {name: np.array(array, np.float64) for name, array in tensors.items()}


def _network(tensors, trunk, head, obs):
    obs = ((obs - tensors["obs_mean"]) * tensors["obs_scale"]).clip(-10, 10)
    layer = f"{trunk}.encoder.vector.0"
    hidden = np.tanh(obs @ tensors[f"{layer}.weight"].T + tensors[f"{layer}.bias"])
    return hidden @ tensors[f"{head}.weight"].T + tensors[f"{head}.bias"]


def log_probabilities(tensors, obs):
    """Of every action, under a categorical policy with one hidden layer."""
    logits = _network(tensors, "trunk", "policy_head", obs)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def log_probability(tensors, rows):
    every = log_probabilities(tensors, rows["vector"])
    return every[np.arange(len(every)), rows["action"][:, 0].astype(int)]


def state_value(tensors, obs):
    return _network(tensors, "value_trunk", "value_head", obs)[:, 0]


def decoupled_loss(logp, proximal, rows, clip):
    ratio, advantage = np.exp(logp - proximal), rows["advantage"]
    clipped = np.minimum(ratio * advantage, ratio.clip(1 - clip, 1 + clip) * advantage)
    return -(np.exp(proximal - rows["logp"]) * clipped).sum()


def assert_resumes_exactly(stops, steer=None, **options):
    """A run that stops and resumes after each iteration of `stops` equals one left alone."""

    def steer_and_stop(trainer, epoch, total_step):
        if steer:
            steer(trainer, epoch, total_step)
        if trainer.metrics.get("iteration", 0) + 1 in stops:
            trainer.stop()

    tiny("whole", **options).fit(steer)
    summary = tiny("parts", **options).fit(steer_and_stop)
    for iteration in stops:
        assert (summary["status"], summary["iteration"]) == ("stopped", iteration)
        summary = Trainer(resume="parts").fit(steer_and_stop)
    assert_same_run("whole", "parts")
