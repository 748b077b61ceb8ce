"""Questions with one right answer, such as "Pick the fruit: wolf, lemon, Egypt, green".

`python examples/text_choice.py` writes them. The held-out ones use other words of the same kinds.
The word lists are model-written.
"""

import json
import random
import re
from pathlib import Path

# Of each kind, the last six words are held out.
WORDS = {
    "animal": "dog cat horse lion bear wolf cow sheep mouse rabbit frog snake "
    "tiger goat fox deer monkey elephant",
    "color": "red blue green yellow black white gray violet beige crimson scarlet turquoise "
    "purple pink brown cyan magenta indigo",
    "fruit": "apple pear banana grape lemon peach plum melon apricot fig strawberry papaya "
    "cherry mango pineapple raspberry coconut blueberry",
    "country": "France Spain Japan China Brazil Canada Egypt India Kenya Peru Sweden Poland "
    "Italy Mexico Norway Germany Greece Russia",
    "vehicle": "car bus train truck boat bicycle plane taxi van tram jeep ferry "
    "ship tractor motorcycle helicopter ambulance submarine",
    "job": "doctor teacher farmer lawyer nurse pilot baker dentist soldier waiter judge writer "
    "engineer chef painter driver scientist carpenter",
}
HELD_OUT, OFFERED = 6, 4


def right_word(completions: list[str], answer: list[str], offered: list[list[str]]) -> list[float]:
    """1 if the first of the offered words that a completion names is the answer."""
    rows = zip(completions, answer, offered, strict=True)
    return [float(first_named(text, words) == right) for text, right, words in rows]


def any_word(completions: list[str], offered: list[list[str]]) -> list[float]:
    """1 for naming an offered word, right or wrong: the format alone."""
    rows = zip(completions, offered, strict=True)
    return [float(first_named(text, words) is not None) for text, words in rows]


def first_named(text: str, words: list[str]) -> str | None:
    known = {word.lower(): word for word in words}
    return next((known[w] for w in re.findall(r"[a-z]+", text.lower()) if w in known), None)


def questions(count: int, held_out: bool) -> list[dict]:
    rng, part = random.Random(held_out), slice(-HELD_OUT, None) if held_out else slice(-HELD_OUT)
    rows = []
    for number in range(count):
        kinds = rng.sample(sorted(WORDS), OFFERED)
        offered, right = [rng.choice(WORDS[kind].split()[part]) for kind in kinds], number % OFFERED
        question = f"Pick the {kinds[right]}: {', '.join(offered)}"
        system = "Answer in one word."
        rows.append(
            {"system": system, "question": question, "answer": offered[right], "offered": offered}
        )
    return rows


if __name__ == "__main__":
    for name, count in ("prompts", 800), ("held_out", 128):
        lines = (json.dumps(row) + "\n" for row in questions(count, name == "held_out"))
        Path(__file__).with_name(f"text_choice_{name}.jsonl").write_text("".join(lines))
