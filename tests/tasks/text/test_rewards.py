import asyncio
import random
from functools import partial

import numpy as np
import pytest
import torch

from ppo_mpi import UsageError
from ppo_mpi.config.flags import parse_flags
from ppo_mpi.config.options import Config
from ppo_mpi.config.values import read_options
from ppo_mpi.errors import TrainingError
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text.classifier import Classifier
from ppo_mpi.tasks.text.prompts import Prompt
from ppo_mpi.tasks.text.reward_function import RewardFunction, Sample
from ppo_mpi.tasks.text.rewards import Rewards
from tests.support.runs import heard, rows
from tests.support.text import (
    CHAT,
    column,
    saved,
    share_of_good,
    text_trainer,
    tiny_model,
    tiny_tokenizer,
    write_records,
)

PROMPTS = [
    Prompt("p.txt, line 1", "first", None, {"q": "first", "Right Answer": 1, "tags": ["t"]}, "q"),
    Prompt("p.txt, line 4", "second \x1b[2J", None, {"q": "second", "Right Answer": 2}, "q"),
    Prompt("p.txt, line 9", "third", None, {"q": "third", "Right Answer": 3}, "q"),
]
SAMPLES = list(map(Sample, PROMPTS, "xyz"))
SECOND = r"'second \\x1b\[2J' \(p.txt, line 4\) with the completion 'y'"


def scores(reward, warn=pytest.fail, **options):
    with heard(warn):
        return Rewards(Config(reward=reward, **options), PROMPTS)(SAMPLES, 0)


def scored(function):
    return scores(function).total


@pytest.mark.parametrize(
    "function",
    [
        lambda prompts, completions, right_answer: (completions, right_answer),
        lambda questions, replies, *, right_answer, absent=0: (replies, right_answer),
        lambda prompt, completion, right_answer: (completion, right_answer),
        lambda query, response, right_answer: (response, right_answer),
        lambda queries, answers, right_answer: (answers, right_answer),
        lambda prompts, **more: (more["completions"], more["Right Answer"]),
        lambda q, completions, right_answer: (completions, right_answer),
        lambda completions, right_answer: (completions, right_answer),
        lambda right_answer, completions, **more: (completions, right_answer),
        lambda completions, prompts, **more: (completions, more["Right Answer"]),
        lambda **more: (more["completions"], more["Right Answer"]),
        lambda responses, right_answer: (responses, right_answer),
        lambda *texts, **more: (texts[1], more["Right Answer"]),
    ],
)
def test_a_function_gets_completions_and_columns_whatever_its_signature(function):
    found = RewardFunction(function, "mine", PROMPTS)(SAMPLES)
    assert found == (["x", "y", "z"], [1, 2, 3])


def test_keywords_are_copies_of_the_other_columns_with_none_for_a_missing_cell():
    found = RewardFunction(lambda p, c, **more: more, "mine", PROMPTS)(SAMPLES)
    assert found.pop("completion_ids") == [[], [], []]
    assert found == {"Right Answer": [1, 2, 3], "tags": [["t"], None, None]}
    assert found["tags"][0] is not PROMPTS[0].columns["tags"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, tag: 0, "takes 'tag', but p.txt, line 1 has 'q'.*Did you mean tags"),
        (lambda texts, right_answer: 0, "name its completions"),
        (lambda solution_str, ground_truth: 0, "takes 'ground_truth'"),
        (lambda texts: 0, r"must take \(prompts, completions\)"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_at_once(function, message):
    with pytest.raises(UsageError, match=message):
        Rewards(Config(reward=function), PROMPTS)


def run_samples(lm, reward, records, **options):
    write_records("p.jsonl", records)
    options |= {"prompts": "p.jsonl", "total_steps": 12, "logged_samples": 12}
    text_trainer(lm, reward=reward, **options).fit()
    return rows("run", "samples")


@pytest.mark.parametrize("chat_template", [False, True])
def test_an_openrlhf_reward_gets_what_the_model_read_and_wrote(lm, chat_template):
    def reward_func(queries, prompts, labels, **kwargs):
        seen.extend(zip(queries, prompts, labels, strict=True))
        rewards = torch.tensor([float(len(query)) for query in queries])
        return {"rewards": rewards, "scores": -rewards, "extra_logs": {}}

    seen, read = [], "user a b assistant" if chat_template else "a b"
    records = [{"input": "a b", "label": "7"}]
    samples = run_samples(lm, reward_func, records, chat_template=chat_template)
    assert seen == [(read + row["completion"], read, "7") for row in samples]
    assert [row["reward"] for row in samples] == [len(query) for query, *_ in seen]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"ground_truth": "7"}, (None, "7", {})),
        ({"answer": "7", "id": 1}, (None, "7", {})),
        (
            {"data_source": "s", "reward_model": {"ground_truth": "7"}, "extra_info": {"n": 1}},
            ("s", "7", {"n": 1}),
        ),
    ],
)
def test_a_verl_reward_is_called_for_each_completion(cells, expected):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, ground_truth, extra_info) == expected
        return {"score": len(solution_str), "acc": True}

    async def awaited(solution_str, **more):
        await asyncio.sleep(0)
        return compute_score(
            more["data_source"], solution_str, more["ground_truth"], more["extra_info"]
        )

    def batched(data_sources, solution_strs, ground_truths, extra_infos):
        return list(map(compute_score, data_sources, solution_strs, ground_truths, extra_infos))

    prompt = Prompt("", "q", None, {"prompt": "q"} | cells, "prompt")
    for function in compute_score, awaited, batched:
        found = Rewards(Config(reward=function), [prompt])(
            [Sample(prompt, "x"), Sample(prompt, "yy")], 0
        )
        assert found.total.tolist() == [1, 2]


def test_rewards_read_a_conversation_as_messages_or_as_text(lm):
    def indexes(prompts, completions, **kwargs):
        try:
            assert {(p[0]["role"], p[-1]["content"]) for p in prompts} == {("system", "b")}
            return [len(completion[0]["content"]) for completion in completions]
        except TypeError:
            return [-1] * len(completions)

    def iterates(completions):
        return [sum(len(turn["content"]) for turn in turns) for turns in completions]

    def reads(prompts, completions):
        return [len(p + c) - (p[0] == "b") for p, c in zip(prompts, completions, strict=True)]

    def counts(completion_ids, **kwargs):
        return list(map(len, completion_ids))

    turns = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    rewards = [indexes, iterates, reads, counts]
    for row in run_samples(lm, rewards, [{"prompt": turns}], chat_template=True):
        found = [row[f"reward_{reward.__name__}"] for reward in rewards]
        assert found == [len(row["completion"])] * 3 + [row["tokens"]]


def test_a_reward_that_draws_from_a_global_generator_gets_the_runs_own_stream():
    def noisy(completions):
        return [random.random() + np.random.rand() for _ in completions]

    before = random.getstate()
    assert scored(noisy).tolist() == scored(noisy).tolist()
    assert random.getstate() == before


def test_rewards_are_weighted_and_none_adds_nothing():
    def given(prompts, completions, values):
        return values

    warnings = []
    both = partial(given, values=[1, None, None]), partial(given, values=[4, 6, None])
    total, terms = scores(both, warnings.append, reward_weights=(2, -0.5))
    np.testing.assert_array_equal(total, [0, -3, np.nan])
    assert list(terms) == ["reward_given", "reward_given_2"]
    assert ["every reward returned None" in text for text in warnings] == [True]


def test_a_rewards_arguments_beat_columns_and_a_class_gives_one_seeded_object():
    at = "tests.support.arguments:"
    assert scored(f"{at}length(scale=10)").tolist() == [11, 12, 13]
    assert scored(f"{at}length(right_answer=(5, 6, 7))").tolist() == [6, 7, 8]
    both = f"{at}Judge(worth=2)", f"{at}Judge( worth=2 ).chance"
    total, terms = scores(both, reward_weights=(1, -1))
    assert (total.tolist(), list(terms)) == ([2] * 3, ["reward_Judge", "reward_chance"])
    assert scored(both[1]).tolist() == terms["reward_chance"].tolist()
    with pytest.raises(UsageError, match="Did you mean scale"):
        scored(f"{at}length(scal=10)")
    with pytest.raises(UsageError, match="name=value"):
        scored(f"{at}length(10)")


def test_one_reward_is_stored_bare_and_several_as_a_tuple():
    assert read_options(parse_flags(["--reward", "my judge"])) == {"reward": "my judge"}
    several = read_options(parse_flags(["--reward", "a:b", "c/d", "--reward-weights", "1", "-.5"]))
    assert several == {"reward": ("a:b", "c/d"), "reward_weights": (1, -0.5)}


def test_a_run_scores_each_row_by_its_own_answer_and_logs_each_reward(lm):
    def even(prompts, completions, answer):
        return [None if number % 2 else number for number in answer]

    write_records("p.jsonl", [{"question": "ab"[n // 4], "answer": n} for n in range(6)])
    options = {"reward": [even, share_of_good], "reward_weights": [1, 6], "logged_samples": 12}
    text_trainer(lm, prompts="p.jsonl", total_steps=12, shards=5, **options).fit()
    samples = rows("run", "samples")
    found = sorted((row["prompt"], row["reward_even"]) for row in samples if row["reward_even"])
    assert found == [("a", 2), ("a", 2), ("b", 4), ("b", 4)]
    goods = [row["completion"].split().count("good") for row in samples]
    totals = [(row["reward_even"] or 0) + good for row, good in zip(samples, goods, strict=True)]
    assert column("reward", "samples") == pytest.approx(totals)
    assert column("reward_even") == [2]
    assert column("reward_share_of_good") == pytest.approx([sum(goods) / 72])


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


@pytest.mark.parametrize("bad", [float("nan"), -np.inf, 1e30, 10**400, "1", [1, 2]], ids=type)
def test_a_value_that_is_no_finite_number_is_named_with_its_prompt(bad):
    with pytest.raises(TrainingError, match=f"reward=.*lambda.* returned .* the prompt {SECOND}"):
        scored(lambda *_: [0, bad, 0])


@pytest.mark.parametrize(
    ("returned", "found"), [([1, 2], "2 values"), (0.5, "0.5"), (None, "None"), ("abc", "'abc'")]
)
def test_the_wrong_count_is_named_with_the_first_prompt(returned, found):
    with pytest.raises(
        TrainingError, match=f"lambda>> returned {found} for 3 completions.*'first'"
    ):
        scored(lambda *_: returned)


def test_a_function_that_raises_is_named_with_the_prompt_that_causes_it():
    with pytest.raises(TrainingError, match=f"lambda>> raised KeyError.*{SECOND}") as caught:
        scored(lambda _, completions: [{"x": 1, "z": 1}[text] for text in completions])
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_failure_that_needs_the_whole_batch_blames_no_single_prompt():
    with pytest.raises(TrainingError, match="a batch of 3 completions, the first for 'first'"):
        scored(lambda prompts, _: [1 / (3 - len(prompts))])


def judge(labels, chat_template=None, architecture="bert", **settings):
    auto_class, names = "AutoModelForSequenceClassification", dict(enumerate(labels))
    model = tiny_model(architecture, auto_class=auto_class, id2label=names, **settings)
    saved("judge", model, chat_template=chat_template)
    return lambda text: model(torch.tensor([tiny_tokenizer().encode(text)])).logits[0].detach()


def classifier(**options):
    model = Classifier("judge", Config(reward="judge", **options), torch.device("cpu"), Pulse())
    return lambda texts, completions, messages=None: model(
        list(map(Sample, [Prompt("", text, messages) for text in texts], completions))
    )


@pytest.mark.parametrize(
    ("template", "read"),
    [(CHAT, "user a assistant b user c assistant good "), (None, "a\nb\nc\ngood")],
)
def test_a_reward_model_reads_the_whole_conversation_in_its_own_template(template, read):
    logits, turns = judge(["score"], template), [("user", "a"), ("assistant", "b"), ("user", "c")]
    messages = [{"role": role, "content": text} for role, text in turns]
    found = classifier(chat_template=True)(["c"], ["good"], messages)
    assert found == pytest.approx(logits(read).tolist())


def test_a_classifier_rewards_a_run_with_its_labels_probability(lm):
    logits = judge(["SAD", "GLAD", "MAD"])
    text_trainer(lm, reward="judge", reward_label="glad", micro_batch_size=5).fit()
    for row in rows("run", "samples"):
        expected = logits(row["prompt"] + row["completion"]).softmax(0)[1]
        assert row["reward"] == pytest.approx(float(expected), abs=1e-5)


def test_one_output_needs_no_label_and_is_the_reward_itself():
    logits = judge(["score"])
    assert classifier()(["a"], [" b"]) == pytest.approx(logits("a b").tolist())


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "fnet"])
@pytest.mark.parametrize("pad_token_id", [1, None])
def test_each_text_scores_as_it_does_alone_whatever_the_padding(architecture, pad_token_id):
    logits = judge(["score"], architecture=architecture, pad_token_id=pad_token_id)
    found = classifier()(["a", "b c d", "e f"], [" good"] * 3)
    alone = [logits(text).item() for text in ("a good", "b c d good", "e f good")]
    assert found == pytest.approx(alone, abs=1e-5)


def test_an_adapter_with_its_own_head_makes_a_reward_model_of_a_language_model(lm):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification

    base = AutoModelForSequenceClassification.from_pretrained(lm, num_labels=1)
    settings = LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, fan_in_fan_out=True)
    adapted = get_peft_model(base, settings).eval()
    adapted.save_pretrained("judge")
    expected = adapted(
        torch.tensor([tiny_tokenizer().encode("user a assistant good ")])
    ).logits.item()
    assert classifier()(["a"], ["good"]) == pytest.approx([expected], abs=1e-5)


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
    with pytest.raises(UsageError, match="`reward_label` with one of: SAD, GLAD"):
        classifier(reward_label=label)


def test_a_model_with_no_trained_classifier_head_is_refused():
    saved("judge")
    with pytest.raises(UsageError, match=r"no weights for score\.weight"):
        classifier(reward_label="LABEL_0")
