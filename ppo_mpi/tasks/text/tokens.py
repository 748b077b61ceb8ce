"""Prompts into tokens, and completions back into text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_mpi.config import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.parallel.world import Pulse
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
        where = f"{config.prompts}, line {prompt.line}"
        text = _as_model_reads(prompt, tokenizer, config.chat_template, where)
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


def _as_model_reads(prompt: Prompt, tokenizer: Any, chat: bool, where: str) -> str:
    if not chat:
        if prompt.messages:
            raise UsageError(f"{where}: the prompt is a conversation. Pass --chat-template.")
        return prompt.text
    messages = prompt.messages or [{"role": "user", "content": prompt.text}]
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template may raise anything
        raise UsageError(f"{where}: the chat template refuses it ({error}). Change it.") from None
