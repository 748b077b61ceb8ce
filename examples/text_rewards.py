"""A reward function, for `--reward examples.text_rewards:score`."""

import re


def score(prompts: list[str], completions: list[str]) -> list[float]:
    """1 for a completion that speaks in the first person, and otherwise 0."""
    return [float(bool(re.search(r"\b(I|[Mm]y|me)\b", text))) for text in completions]
