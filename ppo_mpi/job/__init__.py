"""One job of a run: how it starts, what it does at each boundary, and what it writes."""
