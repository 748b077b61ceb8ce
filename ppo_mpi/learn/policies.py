"""Several policies' rows as one: each figure over all, and each one's own as NAME/POLICY."""

from collections.abc import Mapping
from typing import Any

Row = dict[str, Any]

_COMMON = ("epoch", "iteration", "env_steps")
_JOINS: dict[str, Any] = {
    "samples": sum,
    "minibatches": sum,
    "kl_stop": any,
    "batch_size": max,
    "lr": max,
    "phase": max,
}


def over_policies(rows: Mapping[str, Row], weights: Mapping[str, float] | None = None) -> Row:
    """One policy's row as it is; or of several, the figures over all and then each one's own."""
    return _joined(rows, weights) | (by_policy(rows) if len(rows) > 1 else {})


def _joined(rows: Mapping[str, Row], weights: Mapping[str, float] | None = None) -> Row:
    """Means are weighted by each policy's samples."""
    first, *others = rows.values()
    if not others:
        return first
    weights = weights or {policy: row["samples"] for policy, row in rows.items()}
    joined: Row = {}
    for name in {name: None for row in rows.values() for name in row}:
        known = {policy: row[name] for policy, row in rows.items() if row.get(name) is not None}
        if name in _COMMON:
            joined[name] = first[name]
        elif name in _JOINS:
            joined[name] = _JOINS[name](known.values()) if known else None
        else:
            weight = sum(weights[policy] for policy in known)
            joined[name] = (
                sum(weights[p] * value for p, value in known.items()) / weight if weight else None
            )
    return joined


def by_policy(rows: Mapping[str, Row]) -> Row:
    return {
        f"{name}/{policy}": value
        for policy, row in rows.items()
        for name, value in row.items()
        if name not in _COMMON
    }


def of_policy(row: Row, policy: str) -> Row:
    """The row with this policy's own figures in place of those over all."""
    return row | {
        name.removesuffix(f"/{policy}"): v for name, v in row.items() if name.endswith(f"/{policy}")
    }
