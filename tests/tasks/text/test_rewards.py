import numpy as np
import pytest
import torch

from ppo_mpi.config import Config
from ppo_mpi.errors import TrainingError, UsageError
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text.classifier import Classifier
from ppo_mpi.tasks.text.prompts import Prompt
from ppo_mpi.tasks.text.rewards import Reward
from tests.support.runs import rows
from tests.support.text import saved, text_trainer, tiny_model, tiny_tokenizer

PROMPTS = [Prompt(1, "first"), Prompt(4, "second \x1b[2J"), Prompt(9, "third")]
SECOND = r"'second \\x1b\[2J' \(p.txt, line 4\) with the completion 'y'"


def scored(function):
    return Reward(function, "mine:score", "p.txt")(PROMPTS, ["x", "y", "z"])


@pytest.mark.parametrize(
    "returned",
    [
        [1, 0.0, True],
        (np.float32(1), torch.tensor(0.0), np.True_),
        np.array([[1], [0], [1]]),
        torch.tensor([1.0, 0, 1], requires_grad=True).bfloat16(),
        iter([1, 0, 1]),
    ],
)
def test_any_sequence_of_numbers_is_a_reward(returned):
    assert scored(lambda *_: returned).tolist() == [1, 0, 1]


@pytest.mark.parametrize("bad", [float("nan"), -np.inf, 1e30, 10**400, None, "1", [1, 2]], ids=type)
def test_a_value_that_is_no_finite_number_is_named_with_its_prompt(bad):
    with pytest.raises(TrainingError, match=f"reward=mine:score returned .* the prompt {SECOND}"):
        scored(lambda *_: [0, bad, 0])


@pytest.mark.parametrize(
    ("returned", "found"), [([1, 2], "2 values"), (0.5, "0.5"), (None, "None"), ("abc", "'abc'")]
)
def test_the_wrong_count_is_named_with_the_first_prompt(returned, found):
    with pytest.raises(TrainingError, match=f"score returned {found} for 3 completions.*'first'"):
        scored(lambda *_: returned)


def test_a_function_that_raises_is_named_with_the_prompt_that_causes_it():
    with pytest.raises(TrainingError, match=f"score raised KeyError.*{SECOND}") as caught:
        scored(lambda _, completions: [{"x": 1, "z": 1}[text] for text in completions])
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_failure_that_needs_the_whole_batch_blames_no_single_prompt():
    with pytest.raises(TrainingError, match="a batch of 3 completions, the first for 'first'"):
        scored(lambda prompts, _: [1 / (3 - len(prompts))])


def judge(labels, **settings):
    auto_class, names = "AutoModelForSequenceClassification", dict(enumerate(labels))
    model = tiny_model("bert", auto_class=auto_class, id2label=names, **settings)
    saved("judge", model)
    return lambda text: model(torch.tensor([tiny_tokenizer().encode(text)])).logits[0].detach()


def classifier(**options):
    return Classifier(Config(reward="judge", **options), torch.device("cpu"), Pulse())


def test_a_classifier_rewards_a_run_with_its_labels_probability(lm):
    logits = judge(["SAD", "GLAD", "MAD"])
    text_trainer(lm, reward="judge", reward_label="glad", micro_batch_size=5).fit()
    for row in rows("run", "samples"):
        expected = logits(row["prompt"] + row["completion"]).softmax(0)[1]
        assert row["reward"] == pytest.approx(float(expected), abs=1e-5)


def test_one_output_needs_no_label_and_is_the_reward_itself():
    logits = judge(["score"])
    assert classifier()(["a"], [" b"]) == pytest.approx(logits("a b").tolist())


def test_independent_labels_are_not_made_to_compete():
    logits = judge(["x", "y"], problem_type="multi_label_classification")
    found = classifier(reward_label="y")(["a"], [" b"])
    assert found == pytest.approx([float(logits("a b")[1].sigmoid())])


def test_text_too_long_for_the_classifier_loses_its_start():
    logits = judge(["score"])
    found = classifier()(["a" + " a" * 50], [" good"])
    assert found == pytest.approx(logits("a " * 29 + "good").tolist())


@pytest.mark.parametrize("label", [None, "HAPPY"])
def test_a_missing_label_is_refused_with_those_there_are(label):
    judge(["SAD", "GLAD"])
    with pytest.raises(UsageError, match="--reward-label with one of: SAD, GLAD"):
        classifier(reward_label=label)


def test_a_model_with_no_trained_classifier_head_is_refused():
    saved("judge")
    with pytest.raises(UsageError, match=r"no weights for score\.weight"):
        classifier(reward_label="LABEL_0")
