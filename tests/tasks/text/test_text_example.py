import json

from examples import text_choice
from examples.text_rewards import score
from ppo_mpi import Trainer
from tests.support.jobs import ROOT
from tests.support.runs import rows
from tests.support.text import saved, tiny_model, write_records

EXAMPLES = ROOT / "examples"


def test_the_sentiment_example_runs_with_tiny_models_in_place_of_the_real_ones(lm):
    labels = {0: "NEGATIVE", 1: "POSITIVE"}
    judge = tiny_model("bert", auto_class="AutoModelForSequenceClassification", id2label=labels)
    Trainer(
        config=EXAMPLES / "text_sentiment.toml",
        prompts=EXAMPLES / "text_sentiment_prompts.txt",
        **{"lm": lm, "reward": saved("judge", judge), "total_steps": 64, "out": "run"},
    ).fit()
    assert [(row["samples"], row["lr"]) for row in rows("run", "epochs")] == [(64, 5e-4)]


def test_no_held_out_prompt_is_trained_on():
    trained, held_out = (
        set((EXAMPLES / f"text_sentiment_{name}.txt").read_text().splitlines())
        for name in ("prompts", "held_out")
    )
    assert (len(trained), len(held_out), trained & held_out) == (360, 100, set())


def test_the_choice_example_runs_with_a_tiny_model(lm):
    files = {
        name: write_records(f"{name}.jsonl", text_choice.questions(4, held_out))
        for name, held_out in (("prompts", False), ("eval_prompts", True))
    }
    options = {"lm": lm, "total_steps": 64, "eval_every": 64, "out": "run"}
    found = Trainer(config=EXAMPLES / "text_choice.toml", **files | options).fit()
    assert (found["eval_reward_right_word"], found["reward_any_word"]) == (0, 0)


def test_the_choice_files_are_the_generators_and_share_no_offered_word():
    words = []
    for name, count in ("prompts", 800), ("held_out", 128):
        lines = (EXAMPLES / f"text_choice_{name}.jsonl").read_text().splitlines()
        questions = list(map(json.loads, lines))
        assert questions == text_choice.questions(count, name == "held_out")
        words.append({word for row in questions for word in row["offered"]})
    assert not words[0] & words[1]


def test_only_the_first_offered_word_of_a_completion_counts():
    texts, offered = ["A Lemon.", "wolf, lemon", "lemons"], [["wolf", "lemon"]] * 3
    assert text_choice.right_word(texts, ["lemon"] * 3, offered) == [1, 0, 0]
    assert text_choice.any_word(texts, offered) == [1, 1, 0]


def test_the_example_reward_looks_for_whole_words():
    assert score(["", ""], [" and I left", " It meant mystery"]) == [1, 0]
