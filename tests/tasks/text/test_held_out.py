import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from ppo_mpi import Trainer, UsageError, evaluate, evaluate_policy
from ppo_mpi.errors import WriteError
from tests.support.runs import rows
from tests.support.text import column, text_trainer, tiny_model, tiny_tokenizer, write_records

HELD_OUT = [{"question": q, "answer": a} for q, a in [("j", "good"), ("i h", "h"), ("b a", "a")]]
OPTIONS = {"prompts": "p.jsonl", "eval_prompts": "e.jsonl", "eval_every": 24, "total_steps": 48}
OPTIONS |= {"reward": "tests.support.text:says_the_answer"}


@pytest.fixture(autouse=True)
def files(in_scratch_folder):
    write_records("p.jsonl", [{"question": word, "answer": "good"} for word in "abc"])
    write_records("e.jsonl", HELD_OUT)


def greedy_scores(model):
    tokenizer, scores = tiny_tokenizer(), []
    for row in HELD_OUT:
        prompt = torch.tensor([tokenizer.encode(row["question"])])
        tokens = model.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
        scores.append(tokenizer.decode(tokens).split().count(row["answer"]) / 6)
    return scores


def test_the_log_and_the_command_give_the_score_of_plain_greedy_decoding(lm, capsys):
    text_trainer(lm, **OPTIONS, lora_rank=2, lr=0.05).fit()
    expected = greedy_scores(AutoModelForCausalLM.from_pretrained("run/model"))
    assert column("eval_return")[2:] == [None, pytest.approx(sum(expected) / 3)]
    capsys.readouterr()
    assert evaluate.main(["run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == expected
    at_start = greedy_scores(tiny_model())
    assert evaluate_policy("run", 2, start=True)["returns"] == at_start[:2]
    assert at_start != expected
    evaluate.main(["run", "--prompts", "p.jsonl", "--reward", "tests.support.text:share_of_good"])
    assert "reward  share_of_good: " in capsys.readouterr().out

    # Evaluating draws nothing that training would have drawn.
    options = OPTIONS | {"eval_prompts": None, "eval_every": None}
    text_trainer(lm, "plain", **options, lora_rank=2, lr=0.05).fit()
    weights = [Path(run, "policy.safetensors").read_bytes() for run in ("run", "plain")]
    assert weights[0] == weights[1]
    for arguments, message in [
        ({}, "Name a file of prompts with `prompts`"),
        ({"best": True}, "holds no best_model"),
        ({"video": "clip.mp4"}, "video does not apply to a text run"),
    ]:
        with pytest.raises(UsageError, match=message):
            evaluate_policy("plain", **arguments)


def test_the_best_model_is_that_of_the_best_evaluation_and_outlives_a_resume(lm):
    def reward(prompts, completions, answer):
        if len(prompts) == len(HELD_OUT):
            return [next(scores)] * len(prompts)
        return [text.count("good") for text in completions]

    options, scores = OPTIONS | {"reward": reward, "eval_every": 12}, iter([0, 0, 1, 3, 2, 2])
    text_trainer(lm, "second", **options | {"total_steps": 24}).fit()
    text_trainer(lm, **options | {"total_steps": 36}).fit()
    Trainer(resume="run", out="copy", reward=reward, total_steps=48).fit()
    assert column("eval_return", run="copy") == [1, 3, 2, 2]
    second, best, latest = (
        Path(folder, "model.safetensors").read_bytes()
        for folder in ("second/model", "copy/best_model", "copy/model")
    )
    assert second == best != latest
    with pytest.raises(UsageError, match="Name it with reward"):
        evaluate_policy("copy", best=True)


def test_a_best_model_that_could_not_be_written_is_written_by_a_resume(lm, monkeypatch):
    def full_disk(*arguments):
        raise OSError("The disk is full.")

    text_trainer(lm, "whole", **OPTIONS).fit()
    with monkeypatch.context() as patch:
        patch.setattr("ppo_mpi.tasks.text.task.save_model", full_disk)
        with pytest.raises(WriteError, match="A resume writes it"):
            text_trainer(lm, **OPTIONS).fit()
    Trainer(resume="run").fit()
    whole, resumed = (Path(run, "best_model/model.safetensors") for run in ("whole", "run"))
    assert whole.read_bytes() == resumed.read_bytes()


def test_held_out_prompts_are_checked_at_the_start(lm):
    write_records("e.jsonl", [{"question": "j"}])
    with pytest.raises(UsageError, match=r"takes 'answer', but e\.jsonl, line 1 has 'question'"):
        text_trainer(lm, **OPTIONS).fit()


def test_a_held_out_prompt_that_is_trained_on_is_not_scored(lm):
    def reward(completions, answer):
        return [100 * (word == "seen") for word in answer]

    write_records("e.jsonl", [{"question": " b ", "answer": "seen"}, *HELD_OUT])
    text_trainer(lm, **OPTIONS | {"reward": reward, "total_steps": 24}).fit()
    assert column("eval_return")[-1] == 0
    assert evaluate_policy("run", reward=reward)["returns"] == [0, 0, 0]


def test_held_out_prompts_that_were_all_taken_from_the_training_file_are_not_trained_on(lm):
    write_records("e.jsonl", [{"question": "b", "answer": "good"}])
    options = OPTIONS | {"total_steps": 12}
    text_trainer(lm, **options).fit()
    assert {row["prompt"] for row in rows("run", "samples")} == {"a", "c"}
    with pytest.raises(UsageError, match="none is held out"):
        text_trainer(lm, "same", **options | {"eval_prompts": "p.jsonl"}).fit()
    text_trainer(lm, "all", **options | {"eval_prompts": None, "eval_every": None}).fit()
    with pytest.raises(UsageError, match="has trained on all the prompts"):
        Trainer(resume="all", eval_prompts="e.jsonl", total_steps=24).fit()


def test_a_run_of_the_first_release_goes_on_scoring_prompts_that_it_trains_on(lm):
    options = OPTIONS | {"eval_prompts": "p.jsonl", "total_steps": 12}
    text_trainer(lm, **options, text_rules=1).fit()
    Trainer(resume="run", total_steps=24).fit()
    assert column("eval_return")[-1] is not None
