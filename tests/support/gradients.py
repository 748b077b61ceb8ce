"""Let a test watch or replace each share's gradient."""

from ppo_mpi.kernels.backend import FusedBackend


def share_by_share(monkeypatch):
    """The fused backend takes all shares in one call. This adds a `gradient` that each passes."""
    together = FusedBackend.gradients

    def gradient(self, share, objective, out, key):
        return together(self, [share], objective, [out], [key])[0]

    def gradients(self, shares, objective, outs, keys):
        each = zip(shares, outs, keys, strict=True)
        return [self.gradient(share, objective, out[: self.size], key) for share, out, key in each]

    monkeypatch.setattr(FusedBackend, "gradient", gradient, raising=False)
    monkeypatch.setattr(FusedBackend, "gradients", gradients)
    monkeypatch.setattr(FusedBackend, "epochs", lambda *_: None)
