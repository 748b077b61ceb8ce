import statistics
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ppo_mpi import UsageError
from ppo_mpi.config.options import Config
from ppo_mpi.config.resolve import resolve
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text.backend import TextBackend
from ppo_mpi.tasks.text.tokens import right_padded
from tests.support.jobs import command
from tests.support.runs import rows, summary
from tests.support.text import (
    PROMPTS,
    WORDS,
    assert_same_text_run,
    column,
    saved,
    text_trainer,
    tiny_model,
    write_records,
)

ANSWERS = {"prompts": "p.jsonl", "reward": "tests.support.text:says_the_answer"}


def token_logp(model, prompt, completion):
    """With no batch, no padding and no cache."""
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(1)[range(len(completion)), completion]


def plain_loss(algo, model, start, groups, beta, clip):
    """`groups` are lists of (prompt, completion, reward), sampled from `start`."""
    losses = []
    for group in groups:
        rewards = [reward for *_, reward in group]
        for prompt, completion, reward in group:
            before = token_logp(start, prompt, completion).detach()
            log_ratio = token_logp(model, prompt, completion) - before
            if algo == "grpo":
                advantage = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
                ratio, penalty = log_ratio.exp(), beta * ((-log_ratio).exp() + log_ratio - 1)
            else:
                advantage = reward - (sum(rewards) - reward) / (len(group) - 1)
                ratio, penalty = log_ratio.sum(0, keepdim=True).exp(), 0
            clipped = ratio.clamp(1 - clip, 1 + clip)
            losses.append(penalty - torch.minimum(ratio * advantage, clipped * advantage))
    return torch.cat(losses).mean()


@pytest.mark.parametrize("algo", ["grpo", "rloo"])
def test_two_steps_on_uneven_shards_equal_those_of_a_plain_computation(algo, monkeypatch):
    def reward(prompts, completions):
        return [len(text) % 5 for text in completions]

    def note(batch, outputs):
        for row, length in enumerate(batch["prompt_length"]):
            tokens = batch["action"][row][batch["valid"][row]].tolist()
            text = "".join(" " * (token > 1) + WORDS[token] for token in tokens if token)
            entry = batch["prompt"][row, :length].tolist(), tokens, len(text) % 5
            seen.setdefault(int(batch["group"][row]), []).append(entry)
        return {}

    # Its extra pass would show `note` some rows twice.
    monkeypatch.setattr("ppo_mpi.learn.adaptive.NoiseMeter.interval", lambda *_: 0)
    seen, lr, beta, clip = {}, 0.02, 0.3, {"grpo": 0.05, "rloo": 0.6}[algo]
    sizes = {"group_size": 3, "num_envs": 15, "batch_size": 15, "total_steps": 15, "shards": 2}
    options = {"optimizer": "torch.optim:SGD", "max_grad_norm": None, "micro_batch_size": 5}
    options |= {"reference_kl_coef": beta, "reward": reward, "extra_loss": note, "clip": clip}
    trainer = text_trainer(
        saved("lm", tiny_model("llama")), algo=algo, lr=lr, epochs=2, **sizes | options
    )
    groups = []
    for _ in trainer.fitter():
        groups = groups or [list(group) for group in seen.values()]
    assert [len(group) for group in groups] == [3] * 5
    assert len({len(tokens) for group in groups for _, tokens, _ in group}) > 2

    model, start = tiny_model("llama"), tiny_model("llama")
    for row in rows("run", "epochs"):
        loss = plain_loss(algo, model, start, groups, beta, clip)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        assert row["loss_policy"] + row.get("loss_reference", 0) == pytest.approx(
            loss.item(), abs=1e-5
        )
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        assert row["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= lr * gradient
    assert 0.01 < row["clip_fraction"] < 0.99
    torch.testing.assert_close(trainer.model.lm.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("algo", ["grpo", "rloo"])
def test_the_model_learns_each_rows_answer(lm, algo):
    write_records(
        "p.jsonl", [{"question": "a", "answer": "good"}, {"question": "b", "answer": "j"}]
    )
    sizes = {"num_envs": 48, "batch_size": 16, "total_steps": 288}
    text_trainer(lm, algo=algo, **sizes | ANSWERS).fit()
    rewards = column("reward_says_the_answer")
    assert rewards[0] < 0.2 < 0.45 < rewards[-1]


def test_rloo_takes_the_kl_from_the_reward_and_grpo_does_not(lm):
    def keep(rollout):
        totals.append(rollout["reward"].sum(1))
        return rollout["valid"] * np.arange(12)[:, None], rollout["value"]

    for algo, coefficient in ("grpo", 0), ("rloo", 0.5):
        totals, options = [], {"group_size": 4, "logged_samples": 12, "reference_kl_coef": 0.5}
        text_trainer(lm, algo, algo=algo, advantages=keep, **options).fit()
        reward, kl = (np.array(column(name, "samples", algo)) for name in ("reward", "kl"))
        assert np.abs(kl).max() > 0.1
        np.testing.assert_allclose(np.concatenate(totals), reward - coefficient * kl, atol=1e-6)


def test_equal_rewards_are_counted_and_warned_of_and_move_no_weight(lm, capsys):
    def reward(prompts, completions):
        calls.append(prompts)
        return [0.1] * 11 + [0.1 if len(calls) > 1 else None]

    calls = []
    trainer = text_trainer(lm, algo="grpo", group_size=3, reward=reward)
    trainer.fit()
    assert column("equal_groups_fraction") == [1, 1]
    assert capsys.readouterr().err.count("nothing to learn from") == 1
    torch.testing.assert_close(
        trainer.model.lm.state_dict(), tiny_model().state_dict(), atol=0, rtol=0
    )
    used = [prompt for call in calls for prompt in call]
    assert used[::3] == used[1::3] == used[2::3]
    assert Counter(used[:21:3]) == Counter(PROMPTS)


def backend_for(architecture="gpt2", **options):
    config = Config(**{"algo": "grpo", "reference_kl_coef": 0} | options)
    return TextBackend(tiny_model(architecture), [0, 5], config, torch.device("cpu"), Pulse())


def test_there_is_no_value_head_and_with_no_kl_no_second_model(monkeypatch):
    copies = []
    monkeypatch.setattr("ppo_mpi.tasks.text.backend.copy", SimpleNamespace(deepcopy=copies.append))
    assert backend_for().size == tiny_model().num_parameters()
    assert not copies


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2", "bloom", "mamba", "rwkv"])
def test_reading_each_prompt_once_changes_no_token_and_no_gradient(architecture):
    backend, read = backend_for(architecture), []
    assert backend.module.shares_prompts or architecture in ("mamba", "rwkv")
    rng, group = np.random.default_rng(0), np.array([0, 1, 2, 1, 0, 0, 1])
    prompts = [np.array([[6], [7, 8, 9, 10, 11, 3], [12, 13]][number]) for number in group]
    noise, advantage = 1 - rng.random((7, 6), np.float32), rng.normal(size=(7, 6)).astype("f")
    embeddings = backend.module.lm.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, given: read.append(tuple(given[0].shape)))

    def results():
        batch = backend.decode(prompts, noise)._asdict() | right_padded(prompts)
        batch |= {"advantage": advantage, "target": advantage, "group": group}
        gradient = np.zeros(backend.size, np.float32)
        backend.gradient(backend.place(batch), Config(ent_coef=0.1), gradient, 0)
        return np.concatenate([batch["action"].ravel(), batch["logp"].ravel(), gradient])

    shared = results()
    if backend.module.shares_prompts:
        assert (read[0], *read[-2:]) == ((3, 6), (3, 6), (7, 5))
    backend.module.shares_prompts = False
    np.testing.assert_allclose(shared, results(), rtol=1e-3, atol=1e-3)


def test_sizes_that_are_not_given_become_whole_groups():
    config = resolve({"lm": "x", "algo": "grpo", "group_size": 6}, 1)
    assert (config.num_envs, config.batch_size, config.normalize_advantage) == (66, 66, False)
    assert resolve({"lm": "x", "algo": "rloo"}, 12).num_envs == 96
    with pytest.raises(UsageError, match="Pass `lm`"):
        resolve({"algo": "grpo"}, 1)


def test_three_ranks_resume_and_resize_to_the_bits_of_one_and_print_nothing_twice(lm):
    # Each rank imports transformers, so this is the only job. Scaling makes the rollout 4 groups
    # from 7, and with a batch of 2, some shard has no share.
    write_records("p.jsonl", [{"question": text, "answer": text[0]} for text in PROMPTS])
    write_records("e.jsonl", [{"question": "j " * (1 + n % 9), "answer": "a"} for n in range(70)])
    options = {"algo": "grpo", "group_size": 2, "shards": 3, "num_envs": 14, "batch_size": 4}
    options |= {"batch_schedule": "0:4,28:2", "batch_scaling": "invariant", "lora_rank": 2}
    options |= {"reference_kl_coef": 0.1, "reference_kl_target": 0.01, "total_steps": 36}
    options |= ANSWERS | {"eval_prompts": "e.jsonl", "quiet": False}
    text_trainer(lm, "one", **options).fit()
    text_trainer(lm, "three", **options).fit(lambda trainer, *_: trainer.stop())
    result = command("train", "--resume", "three", ranks=3)
    assert (summary("three")["ranks"], column("num_envs", run="three")) == (3, [14, 14, 8])
    assert_same_text_run("one", "three")
    best = [Path(run, "best_model/model.safetensors").read_bytes() for run in ("one", "three")]
    assert best[0] == best[1]
    assert max(Counter((result.stdout + result.stderr).splitlines()).values()) == 1
    assert all(line.startswith("warning: Invariant") for line in result.stderr.splitlines())
