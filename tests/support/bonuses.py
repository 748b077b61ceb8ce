"""A hook for jobs that need not import torch."""


def constant(rollout, size=0.0, more=(), api_key=None, note=None):
    return {"constant": 0 * rollout["reward"] + size + sum(more)}
