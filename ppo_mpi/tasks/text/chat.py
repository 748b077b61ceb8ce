"""Conversations as the text that a chat template makes of them."""

import re
from dataclasses import replace
from datetime import datetime
from functools import cache
from string import ascii_letters
from typing import Any

from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.tasks.text.prompts import Message

# A template's arguments can only be plain data, so a macro takes the place of the clock's function.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%') %}"
    "{% set n = 0 if loop.first else 2 if part[:1] == '-' else 1 %}"
    "{{ date_fields[part[:n]] ~ part[n:] }}{% endfor %}{% endmacro %}\n"
)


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
