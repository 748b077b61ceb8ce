"""Tiny language models built on the spot, and rewards for them."""

import json
from pathlib import Path

from ppo_mpi import Trainer
from tests.support.runs import assert_same_run, rows

WORDS = ["<end>", "<unknown>", "user", "assistant", "good", "bad", *"abcdefghij"]
PROMPTS = ["a", "b c d e f", "g h", "i j a", "c", "d d d d d d d", "e f"]
CHAT = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
POSITIONS = 32
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_ARCHITECTURES = {
    "gpt2": {"n_positions": POSITIONS},
    "llama": {"intermediate_size": 32, "num_key_value_heads": 1},
    # Its logits are capped after the head, and its window is shorter than the prompts.
    "gemma2": {
        "intermediate_size": 32,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "sliding_window": 4,
        "final_logit_softcapping": 2.0,
    },
    "bloom": {},
    # Past 6 positions it encodes all of them otherwise.
    "phi3": {
        "intermediate_size": 32,
        "max_position_embeddings": POSITIONS,
        "original_max_position_embeddings": 6,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 10.0,
            "short_factor": [1.0] * 4,
            "long_factor": [8.0] * 4,
        },
    },
    "mamba": {"state_size": 4},
    # It ignores the attention mask.
    "rwkv": {"context_length": POSITIONS},
    # It takes no mask.
    "fnet": {"intermediate_size": 32, "max_position_embeddings": POSITIONS},
    "bert": {"intermediate_size": 32, "max_position_embeddings": POSITIONS},
}


def tiny_model(architecture="gpt2", seed=0, auto_class="AutoModelForCausalLM", **settings):
    import torch
    import transformers

    usual = {"vocab_size": len(WORDS), "initializer_range": 0.3, "tie_word_embeddings": True}
    usual |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    settings = _SIZES | usual | _ARCHITECTURES[architecture] | settings
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(architecture, **settings)
        model = getattr(transformers, auto_class).from_config(config).eval()
        if architecture == "rwkv":  # it would start with all tokens equally likely
            for parameter in model.parameters():
                torch.nn.init.normal_(parameter, std=0.5)
    return model


def tiny_tokenizer(chat_template=CHAT):
    """As in SentencePiece, a word's token carries the space before it."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word if word[0] == "<" else f"▁{word}": i for i, word in enumerate(WORDS)}
    inner = Tokenizer(models.WordLevel(vocabulary, "<unknown>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = {"eos_token": "<end>", "pad_token": "<end>", "unk_token": "<unknown>"}
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=chat_template, **special)


def saved(folder, model=None, **tokenizer):
    (model or tiny_model()).save_pretrained(folder)
    tiny_tokenizer(**tokenizer).save_pretrained(folder)
    return str(folder)


def share_of_good(prompts, completions):
    return [text.split().count("good") / 6 for text in completions]


def says_the_answer(completions, answer):
    pairs = zip(completions, answer, strict=True)
    return [text.split().count(word) / 6 for text, word in pairs]


def write_records(path, records):
    Path(path).write_text("\n".join(map(json.dumps, records)))
    return path


def column(name, log="metrics", run="run"):
    return [row[name] for row in rows(run, log)]


def assert_same_text_run(first, second):
    assert_same_run(first, second)
    for name in "samples.jsonl", "model/model.safetensors":
        assert Path(first, name).read_bytes() == Path(second, name).read_bytes()


def text_options(lm, **options):
    """Two iterations of 12 completions. The prompts file is written unless it is there."""
    if not Path("prompts.txt").exists():
        Path("prompts.txt").write_text("\n".join(PROMPTS))
    return {
        "lm": lm,
        "prompts": "prompts.txt",
        "reward": "tests.support.text:share_of_good",
        "num_envs": 12,
        "batch_size": 6,
        "total_steps": 24,
        "max_new_tokens": 6,
        "lr": 1e-2,
        "tensorboard": False,
        "quiet": True,
    } | options


def text_trainer(lm, out="run", **options):
    return Trainer(out=out, **text_options(lm, **options))
