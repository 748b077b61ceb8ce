import json
import math
import shutil
from collections import Counter
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ppo_mpi import Trainer, UsageError, load_policy
from ppo_mpi.errors import TrainingError
from ppo_mpi.tasks.text import hub
from tests.support.runs import rows, summary
from tests.support.text import (
    PROMPTS,
    assert_same_text_run,
    column,
    saved,
    text_options,
    text_trainer,
    tiny_model,
    write_records,
)

TOKENS = torch.tensor([[6, 7, 8, 4]])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"algo": "ppo-ewma", "staleness": 1},
        {"precision": "bf16", "lora_rank": 4},
        {"precision": "bf16", "normalize_reward": True},
    ],
    ids=str,
)
def test_the_model_learns_to_say_the_rewarded_word(lm, options):
    sizes = {"num_envs": 32, "batch_size": 16, "total_steps": 384, "logged_samples": 32}
    text_trainer(lm, **sizes, **options).fit()
    rewards = column("reward", "samples")
    assert np.mean(rewards[:32]) < 0.2
    assert np.mean(rewards[-32:]) > 0.5


def test_the_kl_penalty_holds_the_model_near_its_start(lm):
    for out, coefficient in ("free", 0), ("held", 1):
        sizes = {"num_envs": 32, "batch_size": 16, "total_steps": 256}
        text_trainer(lm, out, **sizes, reference_kl_coef=coefficient, lr=5e-3).fit()
    free, held = (column("reference_kl", run=out) for out in ("free", "held"))
    assert free[0] == pytest.approx(0, abs=1e-4)
    assert held[-1] < free[-1] / 3


def test_the_adaptive_coefficient_falls_below_its_target_and_rises_above(lm):
    text_trainer(lm, total_steps=36, reference_kl_coef=0.1, reference_kl_target=1e-3).fit()
    step = math.exp(0.2 * 12 / 128)
    assert column("reference_kl_coef") == pytest.approx([0.1, 0.1 / step, 0.1])


def test_the_adaptive_step_size_follows_the_kl_of_the_tokens(lm):
    text_trainer(lm, lr_schedule="adaptive", adaptive_kl=0.2, lr=3e-3, epochs=2).fit()
    change = (0.2 / column("approx_kl", "epochs")[1]) ** 0.35
    assert 0.5 < change < 2
    assert column("lr") == pytest.approx([3e-3, 3e-3 * change])


@pytest.mark.parametrize("options", [{"temperature": 0.6}, {"lora_rank": 2, "shards": 3}], ids=str)
def test_the_first_training_pass_finds_a_ratio_of_one(lm, options):
    text_trainer(lm, batch_size=12, epochs=2, **options).fit()
    kls = column("approx_kl", "epochs")
    assert max(kls[::2]) < 1e-9
    assert min(kls[1::2]) > 1e-5


def test_losses_are_means_over_the_real_tokens_of_all_shards(lm):
    def reward(prompts, completions):
        return [len(prompt) for prompt in prompts]

    options = {"reward": reward, "batch_size": 12, "total_steps": 12, "logged_samples": 12}
    for shards in 1, 5:
        text_trainer(lm, f"by{shards}", shards=shards, clip_reward=9, **options).fit()
    # The values start at 0, so each token's error is its completion's clipped reward.
    samples = rows("by5", "samples")
    lengths = [row["tokens"] for row in samples]
    assert len(set(lengths)) > 1
    expected = np.average([min(row["reward"], 9) ** 2 for row in samples], weights=lengths)
    one, five = rows("by1", "epochs")[0], rows("by5", "epochs")[0]
    assert five["loss_value"] == pytest.approx(expected, rel=1e-4)
    assert five["grad_norm"] == pytest.approx(one["grad_norm"], rel=1e-4)
    assert (five["samples"], summary("by5")["tokens"]) == (12, sum(lengths))
    assert summary("by5")["episode_return"] == np.mean([row["reward"] for row in samples])


def test_twenty_epochs_over_small_batches_stay_finite_with_a_large_vocabulary():
    lm = saved("wide", tiny_model(vocab_size=50_257, hidden_size=4, num_hidden_layers=1))
    sizes = {"num_envs": 100, "batch_size": 10, "epochs": 20, "total_steps": 100}

    def reward(prompts, completions):
        return np.arange(len(prompts)) % 3

    found = text_trainer(lm, **sizes, max_new_tokens=1, reward=reward).fit()
    assert (found["grad_steps"], found["skipped_steps"]) == (200, 0)
    assert all(None not in row.values() for row in rows("run", "epochs"))
    assert all(
        p.isfinite().all() for p in AutoModelForCausalLM.from_pretrained("run/model").parameters()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_envs": 10, "batch_size": 2000, "epochs": 20}, "batch_size=2000.*num_envs=10"),
        ({"prompts": None}, "`prompts`"),
        ({"reward": None}, "`reward`"),
        ({"reward": "score"}, "module:name"),
        ({"reward_label": "GLAD"}, "reward_label has no effect"),
        ({"backend": "fused"}, "backend=fused cannot be combined with lm"),
        ({"batch_auto": True}, "lm cannot be combined with batch_auto"),
        ({"algo": "grpo"}, "num_envs=12 must be whole groups of group_size=8"),
        ({"algo": "rloo", "group_size": 6, "shards": 3}, "multiple of 6, from 18 up"),
        ({"eval_every": 12}, "Pass `eval_prompts`"),
        ({"eval_episodes": 5}, "lm cannot be combined with eval_episodes"),
        ({"reward_weights": [1, 2]}, "one weight for each reward"),
        ({"template_date": "Monday"}, "is no date"),
        ({"template_date": "2030-01-01"}, "template_date has no effect"),
        ({"chat_template": True, "chat_template_kwargs": {"tone": 1}}, "that reads 'tone'"),
        ({"algo": "ppg"}, "lm cannot be combined with algo=ppg"),
        ({"reference_kl_target": 1, "reference_kl_coef": 0}, "cannot adapt"),
        ({"max_new_tokens": 26}, "prompts.txt, line 6: the prompt has 7 tokens.*32 positions"),
        ({"max_new_tokens": 32}, "leaves no room"),
        ({"lm": "./absent"}, "not a folder on this host"),
        ({"lm": "."}, "holds no config.json"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_the_folder_is_made(lm, options, message):
    with pytest.raises(UsageError, match=message):
        Trainer(out="run", **text_options(lm) | options).fit()
    assert not Path("run").exists()


def test_a_prompt_that_just_fits_is_trained_on():
    lm = saved("endless", tiny_model(vocab_size=2000))
    text_trainer(lm, max_new_tokens=25, logged_samples=12).fit()
    assert 25 in [row["tokens"] for row in rows("run", "samples") if row["prompt"] == PROMPTS[5]]


def test_a_micro_batch_too_large_for_the_host_is_refused(lm, monkeypatch):
    monkeypatch.setattr("ppo_mpi.tasks.text.task.available_bytes", lambda: 2**21)
    sizes = {"num_envs": 1500, "batch_size": 1500, "micro_batch_size": 1500, "total_steps": 1500}
    with pytest.raises(UsageError, match="Lower micro_batch_size"):
        text_trainer(lm, **sizes).fit()


@pytest.mark.parametrize(
    ("name", "message"), [("tokenizer*", "tokenizer"), ("*.safetensors", "cannot be loaded")]
)
def test_a_model_folder_with_a_part_missing_is_refused(lm, name, message):
    shutil.copytree(lm, "lm", ignore=shutil.ignore_patterns(name))
    with pytest.raises(UsageError, match=message):
        text_trainer("lm").fit()


def test_a_models_own_code_runs_only_when_it_is_trusted(lm, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    shutil.copytree(lm, "lm")
    Path("lm/mine.py").write_text(
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        "open('it-ran', 'w').close()\n"
        "class Mine(GPT2Config):\n    model_type = 'mine'\n"
        "class Model(GPT2LMHeadModel):\n    config_class = Mine\n"
    )
    classes = {"AutoConfig": "mine.Mine", "AutoModelForCausalLM": "mine.Model"}
    config = json.loads(Path("lm/config.json").read_text())
    Path("lm/config.json").write_text(
        json.dumps(config | {"model_type": "mine", "auto_map": classes})
    )
    with pytest.raises(UsageError, match="`trust_remote_code`"):
        text_trainer("lm").fit()
    assert not Path("it-ran").exists()
    assert text_trainer("lm", trust_remote_code=True).fit()["status"] == "finished"
    assert Path("it-ran").exists()


def test_each_pass_over_the_file_uses_every_prompt_once_in_a_new_order(lm):
    text_trainer(lm, shards=3, logged_samples=12).fit()
    used = column("prompt", "samples")
    assert Counter(used[:7]) == Counter(used[7:14]) == Counter(used[14:21]) == Counter(PROMPTS)
    assert used[:7] != used[7:14]


def test_a_chat_template_wraps_prompts_and_conversations_for_the_model_alone(lm):
    turns = [("user", "b"), ("assistant", "c"), ("user", "d")]
    records = ["a", {"messages": [{"role": role, "content": text} for role, text in turns]}]
    write_records("p.jsonl", records)
    assert tokens_read(lm, prompts="p.jsonl") == {(2, 6, 3), (2, 7, 3, 8, 2, 9, 3)}
    assert set(column("prompt", "samples")) == {"a", "d"}
    with pytest.raises(UsageError, match=r"line 2: .*`chat_template`"):
        text_trainer(lm, "other", prompts="p.jsonl").fit()
    with pytest.raises(UsageError, match="has no chat template"):
        text_trainer(saved("bare", chat_template=None), "other", chat_template=True).fit()


def tokens_read(lm, out="run", **options):
    """The distinct prompts of a run of one iteration, as the model read them."""
    seen = set()

    def note(batch, outputs):
        pairs = zip(batch["prompt"].tolist(), batch["prompt_length"], strict=True)
        seen.update(tuple(tokens[:length]) for tokens, length in pairs)
        return {}

    text_trainer(lm, out, chat_template=True, extra_loss=note, total_steps=12, **options).fit()
    return seen


def test_a_chat_template_gets_its_arguments():
    lm = saved("lm", chat_template="{{ messages[0].content }} {{ 'good' if polite else 'bad' }}")
    Path("prompts.txt").write_text("a")
    assert tokens_read(lm, chat_template_kwargs={"polite": True}) == {(6, 4)}


def test_a_template_that_prints_the_date_resumes_exactly_on_the_next_day(monkeypatch):
    def set_clock(day):
        now = datetime(2030, 1, day)
        clock = SimpleNamespace(today=now.date, now=lambda: now)
        monkeypatch.setattr("ppo_mpi.tasks.text.task.date", clock)
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)

    template = "{{ 'good' if strftime_now('on %-d %b %Y') == 'on 1 Jan 2030' else 'bad bad' }}"
    template += " {{ messages[0].content }}"
    lm = saved("lm", chat_template=template)
    set_clock(1)
    text_trainer(lm, "whole", chat_template=True).fit()
    text_trainer(lm, chat_template=True, total_steps=12).fit()
    set_clock(2)
    Trainer(resume="run", total_steps=24).fit()
    assert_same_text_run("whole", "run")
    assert 'template_date = "2030-01-01"' in Path("run/config.toml").read_text()
    assert (5, 5, 6) in tokens_read(lm, "today")


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_an_adapters_folder_trains_on_from_the_adapted_model(lm, lora_rank):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    settings = LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(lm), settings).eval()
    adapted.save_pretrained("adapter")
    start = adapted(TOKENS).logits
    assert (start - tiny_model()(TOKENS).logits).abs().max() > 0.1
    text_trainer("adapter", lora_rank=lora_rank, lr=3e-5, total_steps=12).fit()
    moved = (AutoModelForCausalLM.from_pretrained("run/model")(TOKENS).logits - start).abs().max()
    assert 1e-5 < moved < 0.05
    assert not Path("run/model/adapter").exists()


@pytest.mark.parametrize(
    ("base", "message"),
    [(None, "does not name its model"), ("./gone", "whose base='./gone' is not")],
)
def test_an_adapter_without_its_model_is_refused(base, message):
    Path("adapter").mkdir()
    write_records("adapter/adapter_config.json", [{"base_model_name_or_path": base}])
    with pytest.raises(UsageError, match=message):
        text_trainer("adapter").fit()


def test_a_gap_between_decoding_and_training_that_comes_with_length_is_reported(capsys):
    lm = saved("lm", tiny_model("phi3"))
    Path("prompts.txt").write_text("a b\nc")
    text_trainer(lm, max_new_tokens=4, total_steps=12).fit()
    assert "Decoding and training" not in capsys.readouterr().err
    Trainer(resume="run", max_new_tokens=9, total_steps=24).fit()
    short, long = column("decode_gap")
    assert short < 1e-4 < 0.1 < long
    assert "Decoding and training" in capsys.readouterr().err
    with pytest.raises(UsageError, match="once it passes 6 tokens"):
        text_trainer(lm, "new", max_new_tokens=9).fit()


def test_an_extra_loss_on_tokens_is_trained_and_logged(lm):
    def likelihood(batch, outputs):
        return {"likelihood": -10 * outputs["logp"]}

    text_trainer(lm, extra_loss=likelihood, epochs=3, total_steps=12).fit()
    logged = column("likelihood", "epochs")
    assert logged[2] < 0.8 * logged[0]


@pytest.mark.parametrize(("architecture", "lora_rank"), [("gpt2", 0), ("gpt2", 2), ("llama", 2)])
def test_the_result_loads_with_from_pretrained_and_is_the_trained_model(architecture, lora_rank):
    lm = saved("lm", tiny_model(architecture))
    trainer = text_trainer(lm, lora_rank=lora_rank, checkpoint_every=12)
    trainer.fit()
    trained = trainer.model.lm(TOKENS).logits
    assert (trained - tiny_model(architecture)(TOKENS).logits).abs().max() > 0.05
    loaded = [AutoModelForCausalLM.from_pretrained("run/model")]
    if lora_rank:
        from peft import PeftModel

        loaded.append(PeftModel.from_pretrained(tiny_model(architecture), "run/model/adapter"))
    for model in loaded:
        torch.testing.assert_close(model(TOKENS).logits, trained, atol=1e-4, rtol=0)
    assert AutoTokenizer.from_pretrained("run/model").encode("a good") == [6, 4]


def test_generation_settings_that_transformers_refuses_to_save_are_kept():
    settings = {"temperature": 0.6, "top_p": 0.9, "do_sample": False, "eos_token_id": [0, 1]}
    Path(saved("lm"), "generation_config.json").write_text(json.dumps(settings))
    text_trainer("lm", total_steps=12, lora_rank=2).fit()
    kept = AutoModelForCausalLM.from_pretrained("run/model").generation_config
    assert {name: getattr(kept, name) for name in settings} == settings


def test_a_save_that_fails_leaves_the_model_before_it(lm, monkeypatch):
    text_trainer(lm).fit()
    before = Path("run/model/model.safetensors").read_bytes()

    def disk_full(path):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(hub, "sync_path", disk_full)
    with pytest.raises(TrainingError, match="No space left"):
        Trainer(resume="run", total_steps=36).fit()
    assert Path("run/model/model.safetensors").read_bytes() == before
    assert not list(Path("run").glob(".model*"))


def test_a_new_run_does_not_overwrite_a_model_in_its_folder(lm):
    shutil.copytree(lm, "run/model")
    with pytest.raises(UsageError, match="already holds model"):
        text_trainer("run/model").fit()


def test_load_policy_points_to_from_pretrained(lm):
    text_trainer(lm).fit()
    with pytest.raises(UsageError, match="from_pretrained"):
        load_policy("run")


def test_terminal_escapes_stay_inert_in_the_samples_log(lm):
    Path("prompts.txt").write_text("a \x1b]0;title\x07 \x9b2J \u202e \x7f b")
    text_trainer(lm).fit()
    assert Path("run/samples.jsonl").read_text().replace("\n", "").isprintable()
    assert column("prompt", "samples") == [Path("prompts.txt").read_text()] * 16


def test_the_batch_and_the_rollout_resize_while_it_runs(lm):
    trainer = text_trainer(lm, epochs=2, total_steps=30, shards=2)
    for epoch, _ in trainer.fitter():
        trainer.set_params(**{"batch_size": 3} if epoch == 1 else {"num_envs": 18})
    found = [(r["batch_size"], r["minibatches"], r["samples"]) for r in rows("run", "epochs")]
    assert found == [(6, 2, 12), (3, 4, 12), (3, 6, 18), (3, 6, 18)]


def test_invariant_scaling_resizes_the_completions_with_the_batch(lm):
    text_trainer(lm, batch_scaling="invariant", batch_schedule="0:6,12:3", algo="ppo-ewma").fit()
    assert column("samples", "epochs") == [12, 6, 6]


@pytest.mark.parametrize(
    "options",
    [{"reference_kl_target": 0.01}, {"lora_rank": 2, "algo": "ppo-ewma", "staleness": 1}],
    ids=str,
)
def test_a_resumed_run_equals_one_that_never_stopped(lm, options):
    options = options | {"total_steps": 48, "shards": 2, "max_new_tokens": 3}
    text_trainer(lm, "whole", **options).fit()
    trainer = text_trainer(lm, **options)
    trainer.fit(lambda trainer, epoch, _: epoch == 2 and trainer.stop())
    assert summary("run")["env_steps"] == 24
    Trainer(resume="run").fit()
    assert_same_text_run("whole", "run")


def test_changed_prompts_are_taken_on_resume_with_a_warning(lm, capsys):
    text_trainer(lm).fit()
    Path("prompts.txt").write_text("\r\n\r\n".join(PROMPTS))
    Trainer(resume="run", total_steps=36).fit()
    assert "have changed" not in capsys.readouterr().err
    Path("prompts.txt").write_text("j j")
    Trainer(resume="run", total_steps=48).fit()
    assert "prompts.txt have changed since the checkpoint" in capsys.readouterr().err
    assert column("prompt", "samples")[-8:] == ["j j"] * 8


def test_a_row_with_choices_is_refused_until_the_prompt_has_them(lm):
    write_records("p.jsonl", [{"question": "a", "choices": ["b", "c"], "answer": "A"}])
    with pytest.raises(UsageError, match=r"would not see 'choices'.*prompt_format"):
        text_trainer(lm, prompts="p.jsonl").fit()
    text_trainer(lm, prompts="p.jsonl", prompt_format="{question} {choices}", total_steps=12).fit()
    assert set(column("prompt", "samples")) == {"a A. b\nB. c"}


def test_a_changed_starting_model_is_refused_on_resume():
    text_trainer(saved("lm")).fit()
    saved("lm", tiny_model(seed=1))
    with pytest.raises(UsageError, match="other weights than this run started from"):
        Trainer(resume="run", total_steps=36).fit()
