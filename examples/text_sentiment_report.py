"""Compare a tuned model with its start on held-out prompts, using transformers alone.

python examples/text_sentiment_report.py runs/sentiment
"""

import sys
import tomllib
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

SAMPLES_PER_PROMPT = 2

run = Path(sys.argv[1])
options = tomllib.loads((run / "config.toml").read_text())
openings = Path(__file__).with_name("text_sentiment_held_out.txt").read_text().splitlines()
tokenizer = AutoTokenizer.from_pretrained(run / "model", padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
start = AutoModelForCausalLM.from_pretrained(options["lm"])
tuned = AutoModelForCausalLM.from_pretrained(run / "model")
classify = pipeline("text-classification", options["reward"], batch_size=20)


def log_probs(model, tokens, mask, count):
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    output = model(tokens, attention_mask=mask, position_ids=positions, logits_to_keep=count + 1)
    return output.logits[:, :-1].log_softmax(2).gather(2, tokens[:, -count:, None])[..., 0]


@torch.no_grad()
def complete(model, prompts):
    """Each prompt's completion, and its KL from the starting model in nats."""
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    settings = {"top_k": 0, "pad_token_id": tokenizer.eos_token_id, "do_sample": True}
    settings |= {name: options[name] for name in ("max_new_tokens", "temperature")}
    tokens = model.generate(**inputs, **settings)
    new = tokens[:, inputs.input_ids.shape[1] :]
    texts = tokenizer.batch_decode(new, skip_special_tokens=True)
    if model is start:
        return texts, [0.0] * len(texts)
    stopped = new == tokenizer.eos_token_id
    real = stopped.cumsum(1) - stopped.long() == 0
    scored = tokens, torch.cat([inputs.attention_mask, real], 1), new.shape[1]
    return texts, ((log_probs(model, *scored) - log_probs(start, *scored)) * real).sum(1).tolist()


prompts = openings * SAMPLES_PER_PROMPT
for name, model in ("start", start), ("tuned", tuned):
    torch.manual_seed(0)
    batches = [complete(model, prompts[at : at + 50]) for at in range(0, len(prompts), 50)]
    completions, kls = ([item for batch in batches for item in batch[part]] for part in (0, 1))
    labels = classify([prompt + text for prompt, text in zip(prompts, completions, strict=True)])
    positive = sum(found["label"] == options["reward_label"] for found in labels)
    print(f"{name}: {positive} of {len(prompts)} positive, KL {sum(kls) / len(kls):.1f} nats")
    for row in range(0, len(openings), 21):
        print(f"  {labels[row]['label']} {prompts[row]!r} {completions[row]!r}")
