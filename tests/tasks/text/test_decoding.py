from dataclasses import replace

import numpy as np
import pytest
import torch

from ppo_mpi import UsageError
from ppo_mpi.config.options import Config
from ppo_mpi.tasks.text.model import Decoder, TextPolicy, draw, fitted
from ppo_mpi.tasks.text.prompts import Prompt
from ppo_mpi.tasks.text.tokens import decoded, right_padded, stop_tokens
from tests.support.text import tiny_model, tiny_tokenizer

PROMPTS = [np.array(p) for p in ([6], [7, 8, 9, 10, 11, 3], [12, 13], [14, 0, 6], [8], [9, 4, 5])]
LIMIT = 7
NOISE = 1 - np.random.default_rng(0).random((len(PROMPTS), LIMIT), np.float32)
ARCHITECTURES = ["gpt2", "llama", "gemma2", "bloom", "mamba", "rwkv"]


def plain_log_probs(model, tokens, temperature=1.0):
    """After the last token, with no cache, no padding and no batch."""
    with torch.no_grad():
        return (model(torch.tensor([tokens])).logits[0, -1] / temperature).log_softmax(0)


def tensors(found):
    return {k: torch.tensor(v) for k, v in (found._asdict() | right_padded(PROMPTS)).items()}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_batched_decoding_gives_the_tokens_of_one_prompt_at_a_time(architecture):
    model, expected = tiny_model(architecture, tie_word_embeddings=False), []
    for prompt in PROMPTS:
        tokens = prompt.tolist()
        for _ in range(LIMIT):
            tokens.append(int(plain_log_probs(model, tokens).argmax()))
        expected.append(tokens[len(prompt) :])
    stop = expected[1][1]
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in expected]
    assert len({len(row) for row in expected}) > 1

    found = fitted(Decoder(TextPolicy(model, 1.0), [stop])).decode(PROMPTS, LIMIT)
    assert [row[valid].tolist() for row, valid in zip(found.action, found.valid, strict=True)] == (
        expected
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_log_probabilities_at_generation_are_the_models_own_and_those_of_training(architecture):
    model = tiny_model(architecture)
    policy = TextPolicy(model, temperature=1.7)
    policy.value_weight.data = torch.linspace(-0.01, 0.01, 16)
    found = fitted(Decoder(policy, stops=[0, 5])).decode(PROMPTS, LIMIT, NOISE)
    assert not found.valid.all()
    trained = {k: v.detach().numpy() for k, v in policy.assess(tensors(found)).items()}
    np.testing.assert_allclose(trained["logp"], found.logp, atol=1e-4)
    np.testing.assert_allclose(trained["value"], found.value, atol=1e-4)
    for row, prompt in enumerate(PROMPTS):
        step = found.valid[row].sum() - 1
        plain = plain_log_probs(model, [*prompt, *found.action[row, :step]], 1.7).numpy()
        assert found.logp[row, step] == pytest.approx(plain[found.action[row, step]], abs=1e-4)
        assert trained["entropy"][row, step] == pytest.approx(-(np.exp(plain) @ plain), abs=1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2", "bloom"])
def test_a_transformer_decodes_a_padded_batch_one_cached_token_at_a_time(architecture):
    model, shapes = tiny_model(architecture), []
    decoder = fitted(Decoder(TextPolicy(model, 1.0)))
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, given: shapes.append(tuple(given[0].shape)))
    decoder.decode(PROMPTS, 3)
    assert shapes == [(6, 6), (6, 1), (6, 1)]


def test_a_model_that_ignores_the_mask_is_not_padded():
    assert not fitted(Decoder(TextPolicy(tiny_model("rwkv"), 1.0))).padded


def test_a_model_that_reads_ahead_is_refused():
    with pytest.raises(UsageError, match="depend on later tokens"):
        fitted(Decoder(TextPolicy(tiny_model("bert"), 1.0)))


def test_decode_batch_size_changes_no_token_and_each_step_beats_the_pulse():
    decoder = Decoder(TextPolicy(tiny_model(), 1.0))
    whole = decoder.decode(PROMPTS, LIMIT, NOISE)
    assert decoder.pulse.beats == LIMIT
    parts = replace(decoder, batch_size=4).decode(PROMPTS, LIMIT, NOISE)
    assert decoder.pulse.beats == 3 * LIMIT
    assert (whole.action == parts.action).all()


def test_the_vocabulary_head_sees_only_the_real_completion_tokens():
    policy, shapes = TextPolicy(tiny_model(), 1.0), []
    found = Decoder(policy, stops=[0, 5]).decode(PROMPTS, LIMIT, NOISE)
    policy.lm.lm_head.register_forward_hook(lambda *call: shapes.append(tuple(call[2].shape)))
    policy.assess(tensors(found))
    assert shapes == [(1, found.valid.sum(), 16)]


def test_tokens_are_drawn_in_proportion_and_never_with_probability_zero():
    log_probs = torch.tensor([0, 0.2, 0, 0.5, 0.3, 0]).log().expand(102, -1)
    uniform = torch.cat([(torch.arange(100) + 0.5) / 100, torch.tensor([2**-24, 1])])
    assert draw(log_probs, uniform)[:, 0].bincount(minlength=6).tolist() == [0, 21, 0, 50, 31, 0]


def test_a_completion_keeps_its_leading_space_and_its_tags_and_loses_its_stop_token():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<turn>"], special_tokens=True)
    action = np.array([[4, 1, 0, 0, 0], [16, 4, 17, 5, 18]])
    valid = np.arange(5) < np.array([[3], [5]])
    prompts, batch = [Prompt("", "a", tokens=np.array([6]))] * 2, {"action": action, "valid": valid}
    old, found = (decoded(tokenizer, [0, 18], Config(text_rules=n), prompts, batch) for n in (1, 2))
    assert [sample.completion for sample in old] == [" good", " good bad"]
    assert [sample[1:] for sample in found] == [
        (" good<unknown>", [4, 1, 0]),
        ("<think> good</think> bad", [16, 4, 17, 5, 18]),
    ]


def test_the_models_own_stop_tokens_join_the_tokenizers():
    model = tiny_model()
    model.generation_config.eos_token_id = [3, 2]
    assert stop_tokens(tiny_tokenizer(), model) == [0, 2, 3]
