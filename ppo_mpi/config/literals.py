"""Values and arguments that are written as in Python. They are parsed, and never run."""

import ast
import math
from typing import Any

from ppo_mpi.config.naming import is_placeholder
from ppo_mpi.config.options import Named
from ppo_mpi.errors import UsageError

# In any letter case. As text, each of them would be true to the code that reads it.
WORDS: dict[str, Any] = {"true": True, "yes": True, "on": True, "none": None, "null": None}
WORDS |= {"false": False, "no": False, "off": False, "inf": math.inf, "-inf": -math.inf}
_FAULTS = SyntaxError, ValueError, TypeError, RecursionError, MemoryError


def literal(text: str) -> Any:
    """Also takes dict(...), [64] * 2, and names such as nn.ReLU, as text. Raises ValueError."""
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except _FAULTS as error:
        raise ValueError(text) from error


def _value(node: Any) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[]) if all(k.arg for k in node.keywords):
            return {item.arg: _value(item.value) for item in node.keywords}
        case ast.Dict():
            return {_value(k): _value(v) for k, v in zip(node.keys, node.values, strict=True)}
        case ast.List():
            return list(map(_value, node.elts))
        case ast.Tuple():
            return tuple(map(_value, node.elts))
        case ast.BinOp(left=ast.List(), op=ast.Mult(), right=ast.Constant(value=int(count))) if (
            count < 100
        ):
            return _value(node.left) * count
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand)
        case ast.Name():
            return WORDS.get(node.id.lower(), node.id)
        case ast.Attribute(value=ast.Name() | ast.Attribute()):
            return f"{_value(node.value)}.{node.attr}"
    return ast.literal_eval(node)


def _argument(node: ast.expr) -> Any:
    """A bare word may be meant as a variable, so only those of `WORDS` are taken."""
    if any(isinstance(it, ast.Name) and it.id.lower() not in WORDS for it in ast.walk(node)):
        return ast.literal_eval(node)
    return _value(node)


def split_call(named: Named, option: str) -> tuple[Named, list[Any], dict[str, Any]]:
    """The name in module:name(arguments), its positional arguments and its keywords."""
    if not isinstance(named, str) or is_placeholder(named) or "(" not in named:
        return named, [], {}
    name, _, rest = named.partition("(")
    try:
        call = ast.parse(f"f({rest}", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError("not one call")
        keywords = {item.arg: _argument(item.value) for item in call.keywords if item.arg}
        if len(keywords) != len(call.keywords):
            raise ValueError("a keyword is repeated or unpacked")
        return name.strip(), list(map(_argument, call.args)), keywords
    except _FAULTS:
        raise UsageError(
            f"{option}: the arguments in {named!r} cannot be read. They must be Python literals "
            "(numbers, quoted text, lists, tuples, dicts, True, False, None), as in "
            "'module:name(steps=200)'."
        ) from None
