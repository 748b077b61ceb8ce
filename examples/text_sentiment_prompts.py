"""Write neutral openings of reviews, to train on and to hold out.

    python examples/text_sentiment_prompts.py

A model wrote the templates and the subjects. The two files share neither.
"""

from itertools import product
from pathlib import Path

TRAINING = (
    "movie film book novel album show play concert restaurant hotel meal game phone laptop car "
    "story ending acting script soundtrack service course museum trip app camera sequel series "
    "episode director",
    [
        "The {} was",
        "This {} is",
        "I thought the {}",
        "Overall, the {}",
        "My review of the {}:",
        "To be honest, this {}",
        "When I think of that {}, I",
        "People ask me about the {}.",
        "After an hour, the {}",
        "Critics say the {}",
        "The new {} seems",
        "What can I say about this {}?",
    ],
)
HELD_OUT = (
    "documentary musical podcast cafe printer bicycle lecture exhibition dessert flight keyboard "
    "comedy poem festival apartment translation plot dialogue cast interview",
    [
        "In my opinion, the {}",
        "Last night's {} felt",
        "We talked about the {}, and",
        "Their latest {} turned out",
        "As for the {}, it",
    ],
)

if __name__ == "__main__":
    for name, (subjects, templates) in {"prompts": TRAINING, "held_out": HELD_OUT}.items():
        lines = [template.format(word) for template, word in product(templates, subjects.split())]
        Path(__file__).with_name(f"text_sentiment_{name}.txt").write_text("\n".join(lines) + "\n")
