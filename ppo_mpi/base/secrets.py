"""Tell passwords, keys and tokens from other values, and hide them in values and in text."""

import re
from collections.abc import Callable, Mapping
from typing import Any

# What stands in a secret's place. In a stored file, its digits tell it from other secrets.
STAND_IN = re.compile(r"<secret(?:-[0-9a-f]+)?>")
_Cover = Callable[[Any], str]

# These match a name in snake case.
_SECRET_NAME = re.compile(
    r"(?:.*_)?(?:\w*pass(?:word|wd|phrase)s?|pass|pwd|pw|secrets?|credentials?|creds|auth|oauth"
    r"|authori[sz]ation|bearer|cookies?|jwt|sig|signature|(?:api|access|auth)?_?token"
    r"|(?:api|access|secret|private|licen[cs]e|auth|account|app|subscription)_?keys?"
    r"|(?:api|access|auth)_tokens|webhook(?:_url)?)(?:_(?:\d+|id|value|str|string|b64|hash))?"
)
_INNOCENT_NAME = re.compile(
    r"(?:.*_)?(?:[be]os|pad|unk|sep|cls|mask|stop|start|end|special|max|min|per)_token|.*token_id"
    r"|(?:.*_)?(?:low|high|band|forward|backward|n|num|per)_pass"
)
# These names are also everyday words, as of a game's pieces. Under them, no short word is a secret.
_EVERYDAY_NAME = re.compile(r"(?:.*_)?(?:token|secrets?|pass|sig|signature|cookies?)")
_EVERYDAY_VALUE = re.compile(r"\d{1,6}|\D{1,5}|<\S+>|\[[A-Z]+\]")
# Under a name that merely ends in "key", such as obs_key, only this counts.
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S{16,}")
_QUOTED = r"""'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*\""""
_BRACKETED = r"\([^()\n]*\)|\[[^\[\]\n]*\]|\{[^{}\n]*\}"
_NAME = re.compile(
    r"""(?<![\w-])(?:(--[\w-]+) (?!-)|([\w-]+)(?:['"]? ?= ?|['"]: ?|: (?=[A-Za-z]*[\d_-])))"""
)
_VALUE = re.compile(rf"""{_QUOTED}|{_BRACKETED}|[^\s,;&'"\\)\]}}]+""")
_UNNAMED = re.compile(
    r"://[^\s/:@]*:([^\s/]+)@|\bhttps?://([^\s/:@]+)@"
    r"|\b(?:Bearer|Basic) (?![a-z]+\b)([\w.~+/=-]{6,})"
    r"|\b(sk-[\w-]{16,}|(?:hf|gh[opsu]|github_pat)_\w{20,}|AKIA[0-9A-Z]{16}|eyJ[\w-]+\.[\w.-]{16,})"
)
_NO_SECRETS = {"none", "null", "true", "false", "", "...", "tuple"}  # the last is `encode`'s tag
# A shorter one is hidden only where its name stands, since it would be found in any text.
_SHORTEST_KNOWN = 6
_known: set[str] = set()


def notice(value: Any) -> None:
    """From now on, the secrets in `value` are hidden in any text too."""

    def learn(secret: Any) -> str:
        if len(str(secret)) >= _SHORTEST_KNOWN:
            _known.add(str(secret))
        return "<secret>"

    hidden(value, learn)


def hidden(value: Any, cover: _Cover = lambda secret: "<secret>", name: str = "") -> Any:
    """A copy, with `cover(secret)` for each secret at any depth. `name` is the value's own."""
    if isinstance(value, Mapping):
        # All that stands under a name such as `credentials` is secret.
        is_inherited = _is_secret(name, "some text")
        return {k: hidden(v, cover, name if is_inherited else str(k)) for k, v in value.items()}
    if isinstance(value, (list, tuple)):
        names = [name] * len(value)
        for place, before in enumerate(value[:-1], 1):  # a header's pair, or a flag and its value
            if isinstance(before, str) and (len(value) == 2 or before.startswith("-")):
                names[place] = before if _is_secret(before, value[place]) else name
        items = [hidden(item, cover, own) for item, own in zip(value, names, strict=True)]
        return tuple(items) if isinstance(value, tuple) else items
    if _is_secret(name, value):
        return cover(value)
    return _hidden_in(value, cover) if isinstance(value, str) else value


def _is_secret(name: str, value: Any) -> bool:
    if not name or type(value) not in (str, int) or (type(value) is int and value < 1000):
        return False
    if str(value).lower() in _NO_SECRETS or STAND_IN.search(str(value)):
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
    if _EVERYDAY_NAME.fullmatch(name) and _EVERYDAY_VALUE.fullmatch(str(value)):
        return False
    if _SECRET_NAME.fullmatch(name):
        return not _INNOCENT_NAME.fullmatch(name)
    return name.rpartition("_")[2] == "key" and bool(_RANDOM.fullmatch(str(value)))


def _hidden_in(text: str, cover: _Cover) -> str:
    """Text may be a URL, JSON, a header, a command line or a call with its arguments."""
    spans = [found.span(found.lastindex or 0) for found in _UNNAMED.finditer(text)]
    for named in _NAME.finditer(text):
        if found := _VALUE.match(text, named.end()):
            quotes = found[0][0] in "'\""
            start, end = found.start() + quotes, found.end() - quotes
            value = text[start:end]
            is_number = value.isdecimal() and len(value) < 100 and not quotes
            if _is_secret(named[1] or named[2], int(value) if is_number else value):
                spans.append((start, end))
    for secret in [secret for secret in tuple(_known) if secret in text]:
        edge = r"(?<![A-Za-z0-9]){}(?![A-Za-z0-9])" if len(secret) < 12 else "{}"
        spans += [found.span() for found in re.finditer(edge.format(re.escape(secret)), text)]
    covered = [found.span() for found in STAND_IN.finditer(text)]
    parts, done = [], 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > done and not any(low < end and start < high for low, high in covered):
            parts += [text[done:start], cover(text[max(start, done) : end])]
            done = end
    return "".join(parts) + text[done:]
