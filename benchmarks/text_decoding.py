"""Tokens a second of batched decoding, against one prompt at a time and against `generate`.

    python benchmarks/text_decoding.py [--lm NAME] [--rounds N]

The three take turns on one thread and are timed by this process's CPU time, so that other work on
the machine disturbs them little and alike. All sample at temperature 1 and ignore end-of-text.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import torch

from ppo_mpi.tasks.text import hub
from ppo_mpi.tasks.text.model import Decoder, TextPolicy, fitted

BATCH = 32
PROMPTS = Path(__file__).parents[1] / "examples" / "text_sentiment_prompts.txt"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lm", default="distilbert/distilgpt2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=24)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    lm = hub.load_model("AutoModelForCausalLM", hub.Source("lm", flags.lm))
    tokenizer = hub.load_tokenizer(hub.Source("lm", flags.lm))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lm.generation_config.eos_token_id = None
    texts = PROMPTS.read_text().splitlines()[::11][:BATCH]
    prompts = [np.array(tokenizer.encode(text)) for text in texts]
    padded = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    noise = 1 - np.random.default_rng(0).random((BATCH, flags.tokens), np.float32)
    decoder = fitted(Decoder(TextPolicy(lm, 1.0)))

    def batched() -> int:
        return decoder.decode(prompts, flags.tokens, noise).valid.sum()

    def one_at_a_time() -> int:
        # Every eighth prompt is enough for a rate.
        return sum(decoder.decode([p], flags.tokens, noise).valid.sum() for p in prompts[::8])

    def generate() -> int:
        settings = {"do_sample": True, "top_k": 0, "pad_token_id": tokenizer.pad_token_id}
        tokens = lm.generate(**padded, max_new_tokens=flags.tokens, **settings)
        return tokens.numel() - padded.input_ids.numel()

    def generate_greedily() -> int:
        settings = {"do_sample": False, "pad_token_id": tokenizer.pad_token_id}
        tokens = lm.generate(**padded, max_new_tokens=flags.tokens, **settings)
        return tokens.numel() - padded.input_ids.numel()

    def batched_greedily() -> int:
        return decoder.decode(prompts, flags.tokens).valid.sum()

    ways = batched, one_at_a_time, generate, batched_greedily, generate_greedily
    rates: dict[str, list[float]] = {way.__name__: [] for way in ways}
    for _ in range(flags.rounds):
        for way in ways:
            start = time.process_time()
            rates[way.__name__].append(way() / (time.process_time() - start))
    for name, found in rates.items():
        median = statistics.median(found)
        print(f"{name:18} {median:6.0f} tokens/s ({min(found):.0f} to {max(found):.0f})")


if __name__ == "__main__":
    main()
