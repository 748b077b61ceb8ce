"""One run: how it starts, how it is steered, and what it writes."""
