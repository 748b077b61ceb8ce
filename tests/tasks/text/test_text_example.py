from examples.text_rewards import score
from ppo_mpi import Trainer
from tests.support.jobs import ROOT
from tests.support.runs import rows
from tests.support.text import saved, tiny_model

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


def test_the_example_reward_looks_for_whole_words():
    assert score(["", ""], [" and I left", " It meant mystery"]) == [1, 0]
