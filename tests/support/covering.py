"""A covering array: few rows, which between them hold each wanted set of values."""


def covering_rows(axes, wanted, refused):
    """Rows of one value from each axis. No row holds a refused set, and some row each wanted one.

    A value is on one axis only, and the first on each axis goes with any other.
    """
    rows, missing = [], [set(values) for values in wanted]
    while missing:
        row = set(missing[0])
        for axis in axes:
            if row.isdisjoint(axis):
                choices = [row | {value} for value in axis]
                allowed = [one for one in choices if not any(map(one.issuperset, refused))]
                row = max(allowed, key=lambda one: _gain(one, missing))
        rows.append(tuple(value for axis in axes for value in axis if value in row))
        missing = [values for values in missing if not values <= row]
    return rows


def _gain(row, missing):
    """The sets that a row completes; between equals, those that it begins."""
    return sum(values <= row for values in missing), sum(len(values & row) for values in missing)
