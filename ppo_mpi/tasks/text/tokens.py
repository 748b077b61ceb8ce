"""Prompts into tokens, through a chat template if need be, and completions back into text."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache
from string import ascii_letters
from typing import Any

import numpy as np

from ppo_mpi.base.trees import Tree
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text.prompts import Message, Prompt
from ppo_mpi.tasks.text.reward_function import Sample

# A template's arguments can only be plain data, so a macro takes the place of the clock's function.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%') %}"
    "{% set n = 0 if loop.first else 2 if part[:1] == '-' else 1 %}"
    "{{ date_fields[part[:n]] ~ part[n:] }}{% endfor %}{% endmacro %}\n"
)
# Stand for the messages' contents, to show what a template writes around them.
_ASKED, _ANSWERED = "<the question>", "<the reply>"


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
    chat, encoded = None, []
    if config.chat_template:
        chat = ChatTemplate(tokenizer, config.template_date, **config.chat_template_kwargs)
    for prompt in prompts:
        if prompt.messages and not chat:
            raise UsageError(
                f"{prompt.place}: the prompt is a conversation, or has a system message beside it. "
                "Pass --chat-template, or name a column of plain text with --prompt-column."
            )
        where, as_given = prompt.place, config.text_rules == 1
        text = chat.asked(prompt, as_given) if chat else prompt.text
        # A template writes the special tokens itself.
        special = not chat and (as_given or needs_special_tokens(tokenizer, text))
        tokens = tokenizer.encode(text, add_special_tokens=special)
        if not tokens:
            raise UsageError(f"{where}: the tokenizer finds no token in this prompt. Remove it.")
        if context and len(tokens) + config.max_new_tokens > context:
            raise UsageError(
                f"{where}: the prompt has {len(tokens)} tokens, and with max_new_tokens="
                f"{config.max_new_tokens} it passes the model's {context} positions. "
                "Shorten it, or lower --max-new-tokens."
            )
        encoded.append(prompt._replace(tokens=np.array(tokens, np.int32), as_read=text))
        pulse.beats += 1
    return encoded


def needs_special_tokens(tokenizer: Any, text: str) -> bool:
    return not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))


def decoded(
    tokenizer: Any, stops: Sequence[int], config: Config, prompts: Sequence[Prompt], found: Tree
) -> list[Sample]:
    """Special tokens such as <think> stay. Those that end or pad a text do not."""
    unseen = stops if config.text_rules > 1 else tokenizer.added_tokens_decoder
    silent = {token for token in unseen if not tokenizer.decode([token], skip_special_tokens=True)}
    silent |= {tokenizer.eos_token_id, tokenizer.pad_token_id}
    samples = []
    for prompt, taken, real in zip(prompts, found["action"], found["valid"], strict=True):
        context, tokens = prompt.tokens.tolist(), taken[real].tolist()
        said = [token for token in tokens if token not in silent]
        # Decoded alone, a completion can lose its leading space.
        before, whole, alone = map(tokenizer.decode, (context, context + said, said))
        text = whole.removeprefix(before) if whole.startswith(before) else alone
        samples.append(Sample(prompt, text, tokens))
    return samples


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


def dated(config: Config, today: str) -> Config:
    """With the date that templates are given. The run stores it, if one of them asks for it."""
    date = config.template_date or today
    _fields(date)
    return replace(config, template_date=date)


def reads_the_clock(template: object) -> bool:
    return "strftime_now" in str(template)


def unread_arguments(template: object, config: Config) -> list[str]:
    words = {*re.findall(r"\w+", str(template)), "add_generation_prompt", "continue_final_message"}
    return sorted(config.chat_template_kwargs.keys() - words)


class ChatTemplate:
    """Puts a prompt into a tokenizer's template, unless the prompt is in it already."""

    def __init__(self, tokenizer: Any, date: str | None, /, **arguments: Any) -> None:
        self._tokenizer, self._date, self._arguments = tokenizer, date, arguments
        self._bos = tokenizer.bos_token or ""
        user, reply = _turn("user", _ASKED), _turn("assistant", _ANSWERED)
        opening, self._closing = self._around(_ASKED, [user])
        self._invitation = self._around(_ASKED, [user], add_generation_prompt=True)[1]
        self._ending = self._around(_ANSWERED, [user, reply])[1]
        self._start = self._bos if opening.startswith(self._bos) else ""
        of_system = self._around(_ANSWERED, [_turn("system", _ANSWERED), user])[0]
        openings = [text.removeprefix(self._bos).strip() for text in (opening, of_system)]
        # What follows a template's first special token varies, as with a default system message.
        added = tokenizer.get_added_vocab()
        self._marks = tuple(t for t in added if t.strip() and openings[0].startswith(t))
        self._openings = tuple(filter(None, openings))

    def asked(self, prompt: Prompt, as_given: bool = False) -> str:
        """Up to where the model goes on. `as_given` looks for no template within the prompt."""
        if not as_given and (text := self._held_by(prompt)):
            # A table's cell has lost its last line break, or the reply was never opened.
            for ending in filter(None, (self._invitation.rstrip(), self._closing.rstrip())):
                if text.rstrip().endswith(ending):
                    return text.rstrip().removesuffix(ending) + self._invitation
            return text
        goes_on = prompt.conversation[-1]["role"] == "assistant"
        how = "continue_final_message" if goes_on else "add_generation_prompt"
        turns = prompt.conversation if as_given else self._turns(prompt)
        return self._rendered(turns, prompt.place, **{how: True})

    def answered(self, prompt: Prompt, completion: str) -> str:
        if self._held_by(prompt):
            return self.asked(prompt) + completion + self._ending
        turns = self._turns(prompt)
        begun = turns.pop()["content"] if turns[-1]["role"] == "assistant" else ""
        return self._rendered([*turns, _turn("assistant", begun + completion)], prompt.place)

    def _held_by(self, prompt: Prompt) -> str | None:
        """The prompt's text with the template's own start, if it is in the template."""
        text = prompt.text.lstrip().removeprefix(self._bos)
        is_marked = text.lstrip().startswith(self._marks)
        is_opened = text.lstrip().startswith(self._openings) or any(m in text for m in self._marks)
        closings = filter(None, (self._closing.strip(), self._invitation.strip()))
        is_held = is_marked or (is_opened and any(closing in text for closing in closings))
        return self._start + text if is_held and len(prompt.conversation) == 1 else None

    def _turns(self, prompt: Prompt) -> list[Message]:
        first, *later = prompt.conversation
        return [first | {"content": first["content"].removeprefix(self._start)}, *later]

    def _around(self, content: str, messages: list[Message], **how: bool) -> tuple[str, str]:
        with suppress(UsageError):  # some templates take no system message
            before, found, after = self._rendered(messages, "", **how).partition(content)
            return (before, after) if found else ("", "")
        return "", ""

    def _rendered(self, messages: list[Message], place: str, **how: bool) -> str:
        """A template that asks for the time gets the date, so a run reads the same on any day."""
        arguments = how | self._arguments
        try:
            template = self._tokenizer.get_chat_template(tools=arguments.get("tools"))
            if self._date and reads_the_clock(template):
                arguments["chat_template"] = _FIXED_CLOCK + template
                arguments["date_fields"] = _fields(self._date)
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
        except Exception as error:  # a template may raise anything
            fault = f"{place}: the chat template refuses it ({error}). Change it."
            raise UsageError(fault) from None


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


@cache
def _fields(date: str) -> dict[str, str]:
    """What each of strftime's codes stands for."""
    try:
        time = datetime.fromisoformat(date)
    except ValueError:
        raise UsageError(f"template_date={date!r} is no date. Write it like 2026-01-31.") from None
    codes = (flag + letter for flag in ("", "-") for letter in ascii_letters)
    return {"": ""} | {code: time.strftime(f"%{code}") for code in codes}
