import numpy as np
import pytest

from tests.support.losses import (
    assert_resumes_exactly,
    decoupled_loss,
    log_probability,
    watch_shares,
)
from tests.support.runs import rows, tiny


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_the_loss_clips_around_the_weighted_mean_of_all_earlier_weights(monkeypatch, backend):
    shares = watch_shares(monkeypatch, backend)
    options = {"ewma_decay": 0.8, "lr": 0.02, "clip": 0.05, "shards": 1}
    tiny("run", algo="ppo-ewma", backend=backend, **options).fit()
    assert len(shares) == 32
    assert max(row["clip_fraction"] for row in rows("run", "epochs")) > 0.1
    for step, share in enumerate(shares):
        weights = 0.8 ** np.arange(step, -1, -1)
        average = {
            name: np.average([s.tensors[name] for s in shares[: step + 1]], 0, weights)
            for name in share.tensors
            if share.tensors[name].size
        }
        logp, proximal = (log_probability(t, share.rows) for t in (share.tensors, average))
        expected = decoupled_loss(logp, proximal, share.rows, 0.05)
        assert share.sums["loss_policy"] == pytest.approx(expected, abs=1e-4)


def test_the_moving_average_survives_a_resume():
    assert_resumes_exactly([2], algo="ppo-ewma", lr=0.02, advantage_decay=0.5)
