"""Read a YAML file as plain values."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from ppo_mpi.errors import UsageError


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> Any:
        """PyYAML would let the last of two equal keys win, and read a forgotten value as null."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, value in (pair for pair in node.value if isinstance(pair[0], yaml.ScalarNode)):
            is_repeated = key.value in seen and key.value != "<<"
            if is_repeated or (value.value == "" and value.tag.endswith(":null")):
                problem = f"{key.value} {'is given twice' if is_repeated else 'has no value'}"
                raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
            seen.add(key.value)
        return node

    def construct_integer(self, node: Any) -> Any:
        """YAML 1.1 reads 064 as octal, and 500:32 in base 60."""
        return (
            node.value if re.search(r"^[-+]?0\d|:", node.value) else self.construct_yaml_int(node)
        )

    def construct_ordered_dict(self, node: Any) -> dict[Any, Any]:
        """As the RL Zoo saves the config.yml of a trained agent."""
        (pairs,) = self.construct_sequence(node, deep=True)
        return dict(pairs)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_yaml_seq)
_Loader.add_constructor(
    "tag:yaml.org,2002:python/object/apply:collections.OrderedDict", _Loader.construct_ordered_dict
)


def read_yaml(text: str, path: str | Path, remedy: Callable[[str], str]) -> dict[str, Any]:
    """`remedy` says what to do about a line that cannot be read."""
    if space := re.search(
        r"^[^#\n'\"]*:\u00a0.*", text, re.MULTILINE
    ):  # which would be part of a word
        raise UsageError(f"{path} has the line {space[0][:80]!r}. {remedy(space[0])}")
    try:
        table = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = " ".join(str(getattr(error, "problem", None) or error).split())
        line = "".join(text.split("\n")[mark.line :][:1]) if mark else ""
        where = f" Line {mark.line + 1} is {line[:80]!r}." if mark and line else ""
        raise UsageError(f"{path} is not plain YAML: {cause}.{where} {remedy(line)}") from None
    if not (table and isinstance(table, dict) and all(isinstance(key, str) for key in table)):
        raise UsageError(f"{path} holds no options. Write each as key: value.")
    return table
