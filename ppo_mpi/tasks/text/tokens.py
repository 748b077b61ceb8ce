"""Prompts into tokens, and completions back into text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text.chat import rendered
from ppo_mpi.tasks.text.prompts import Prompt


def encode_prompts(
    prompts: Sequence[Prompt], tokenizer: Any, config: Config, context: int | None, pulse: Pulse
) -> list[np.ndarray]:
    if config.chat_template and not tokenizer.chat_template:
        raise UsageError(f"lm={config.lm!r} has no chat template. Leave out --chat-template.")
    if context and config.max_new_tokens >= context:
        raise UsageError(
            f"max_new_tokens={config.max_new_tokens} leaves no room for a prompt in the model's "
            f"{context} positions. Lower --max-new-tokens."
        )
    encoded = []
    for prompt in prompts:
        where, text = prompt.place, _as_model_reads(prompt, tokenizer, config)
        # A template writes the special tokens itself.
        tokens = tokenizer.encode(text, add_special_tokens=not config.chat_template)
        if not tokens:
            raise UsageError(f"{where}: the tokenizer finds no token in this prompt. Remove it.")
        if context and len(tokens) + config.max_new_tokens > context:
            raise UsageError(
                f"{where}: the prompt has {len(tokens)} tokens, and with max_new_tokens="
                f"{config.max_new_tokens} it passes the model's {context} positions. "
                "Shorten it, or lower --max-new-tokens."
            )
        encoded.append(np.array(tokens, np.int32))
        pulse.beats += 1
    return encoded


def completion_text(tokenizer: Any, prompt: np.ndarray, completion: np.ndarray) -> str:
    """What the completion adds to the prompt: decoded alone, it can lose its leading space."""
    before, whole, alone = (
        tokenizer.decode(tokens.tolist(), skip_special_tokens=True)
        for tokens in (prompt, np.concatenate([prompt, completion]), completion)
    )
    return whole.removeprefix(before) if whole.startswith(before) else alone


def completion_texts(
    tokenizer: Any, prompts: Sequence[np.ndarray], action: np.ndarray, valid: np.ndarray
) -> list[str]:
    rows = zip(prompts, action, valid, strict=True)
    return [completion_text(tokenizer, prompt, tokens[real]) for prompt, tokens, real in rows]


def stop_tokens(tokenizer: Any, model: Any) -> list[int]:
    """A chat model often ends its turn with another token than the tokenizer's end-of-text."""
    of_model = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    found = [*(of_model if isinstance(of_model, list) else [of_model]), tokenizer.eos_token_id]
    return sorted({token for token in found if token is not None})


def right_padded(sequences: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """The prompts' entries of a rollout tensordict."""
    lengths = np.array([len(sequence) for sequence in sequences], np.int64)
    tokens = np.zeros((len(sequences), lengths.max()), np.int64)
    tokens[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(sequences)
    return {"prompt": tokens, "prompt_length": lengths}


def check_vocabulary(prompts: Sequence[Prompt], encoded: Sequence[np.ndarray], lm: Any) -> None:
    known = len(lm.get_input_embeddings().weight)
    for prompt, tokens in zip(prompts, encoded, strict=True):
        if tokens.max() >= known:
            raise UsageError(
                f"The prompt {prompt.described} has token {tokens.max()}, but the model knows "
                f"only {known}. Give the model its own tokenizer."
            )


def _as_model_reads(prompt: Prompt, tokenizer: Any, config: Config) -> str:
    if config.chat_template:
        arguments = {"add_generation_prompt": True} | config.chat_template_kwargs
        return rendered(
            tokenizer, prompt.conversation, config.template_date, prompt.place, **arguments
        )
    if prompt.messages:
        raise UsageError(
            f"{prompt.place}: the prompt is a conversation, or has a system message beside it. "
            "Pass --chat-template, or name a column of plain text with --prompt-column."
        )
    return prompt.text
