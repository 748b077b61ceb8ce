"""Prompts into tokens, through a chat template if need be, and completions back into text."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache
from string import ascii_letters
from typing import Any

import numpy as np

from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text.prompts import Message, Prompt

# A template's arguments can only be plain data, so a macro takes the place of the clock's function.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%') %}"
    "{% set n = 0 if loop.first else 2 if part[:1] == '-' else 1 %}"
    "{{ date_fields[part[:n]] ~ part[n:] }}{% endfor %}{% endmacro %}\n"
)


def encode_prompts(
    prompts: Sequence[Prompt], tokenizer: Any, config: Config, context: int | None, pulse: Pulse
) -> list[Prompt]:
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
        encoded.append(prompt._replace(tokens=np.array(tokens, np.int32)))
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
    tokenizer: Any, prompts: Sequence[Prompt], action: np.ndarray, valid: np.ndarray
) -> list[str]:
    rows = zip(prompts, action, valid, strict=True)
    return [completion_text(tokenizer, prompt.tokens, taken[real]) for prompt, taken, real in rows]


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


def check_vocabulary(prompts: Sequence[Prompt], lm: Any) -> None:
    known = len(lm.get_input_embeddings().weight)
    for prompt in prompts:
        if (highest := prompt.tokens.max()) >= known:
            raise UsageError(
                f"The prompt {prompt.described} has token {highest}, but the model knows "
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


def dated(config: Config, today: str) -> Config:
    """With the date that templates are given. The run stores it, if one of them asks for it."""
    date = config.template_date or today
    _fields(date)
    return replace(config, template_date=date)


def reads_the_clock(template: object) -> bool:
    return "strftime_now" in str(template)


def unread_arguments(template: object, config: Config) -> list[str]:
    words = set(re.findall(r"\w+", str(template)))
    return sorted(config.chat_template_kwargs.keys() - words)


def rendered(
    tokenizer: Any, messages: list[Message], date: str | None, place: str, **arguments: Any
) -> str:
    """A template that asks for the time gets `date`, so that a run reads the same on any day."""
    try:
        template = tokenizer.get_chat_template(tools=arguments.get("tools"))
        if date and reads_the_clock(template):
            arguments |= {"chat_template": _FIXED_CLOCK + template, "date_fields": _fields(date)}
        return tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
    except Exception as error:  # a template may raise anything
        raise UsageError(f"{place}: the chat template refuses it ({error}). Change it.") from None


@cache
def _fields(date: str) -> dict[str, str]:
    """What each of strftime's codes stands for."""
    try:
        time = datetime.fromisoformat(date)
    except ValueError:
        raise UsageError(f"template_date={date!r} is no date. Write it like 2026-01-31.") from None
    codes = (flag + letter for flag in ("", "-") for letter in ascii_letters)
    return {"": ""} | {code: time.strftime(f"%{code}") for code in codes}
