"""Options from users' files, and the config that a run stores."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from ppo_mpi.base.bundles import SB3_MODEL, kind_of_file
from ppo_mpi.base.files import CONFIG, holds_run, read_text
from ppo_mpi.base.messages import log
from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import LOCATION_OPTIONS, OPTIONS, Config
from ppo_mpi.config.sharing import revealed, shareable
from ppo_mpi.config.trust import Origin
from ppo_mpi.config.values import read_options
from ppo_mpi.config.zoo import is_zoo_file, zoo_options
from ppo_mpi.errors import UsageError

_GROUPS = {option.group.lower() for option in OPTIONS.values()}
_BACKSLASHES = "Put a path with backslashes in 'single quotes'."
_TOML_FORM = 'Write each key once, as key = 0.5, key = "text", key = true or key = [64, 64].'
_YAML_FORM = "Write each key once, as key: value, and indent with plain spaces."
_YAML_NAME = "Write key = value; or, if the file is YAML, end its name in .yml."
_SWITCHES = ("yes", "no", "on", "off")
# A file with more options is a run's config.toml. The first release's name none as unused.
_MOST_TYPED = 100
# These leave a run's weights as they are.
INCIDENTAL_OPTIONS = (
    *(name for name, option in OPTIONS.items() if option.group == "Output"),
    *("checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "timeout"),
)


def read_given(keywords: dict[str, Any]) -> dict[str, Any]:
    """Checked keywords, laid over the options of the files that they name."""
    path = keywords.get("config")
    given = _laid_over(_from_file(Path(path), keywords), keywords) if path else keywords
    model = Path(given.get("warm_start") or "")
    if kind_of_file(model) != SB3_MODEL:
        return given
    from ppo_mpi.config.sb3_model import read_sb3_model

    found = read_sb3_model(model, given.get("normalize_obs"))
    for note in found.notes:
        log.warning(f"{model}: {note}")
    return found.options | given


def _laid_over(file: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """A flag that overrules a line of the file also releases the lines that depend on that."""
    now, before = (Config(**each).inert_options() for each in (file | flags, flags | file))
    allowed = (now.keys() - before.keys() - flags.keys()) & file.keys()
    if "allow_unused" not in file and len(file) > _MOST_TYPED:
        allowed = file.keys() - flags.keys()
    allowed |= {*file.get("allow_unused", ()), *flags.get("allow_unused", ())}
    return file | flags | ({"allow_unused": tuple(sorted(allowed))} if allowed else {})


def _from_file(path: Path, keywords: dict[str, Any]) -> dict[str, Any]:
    options = revealed(read_config(path, keywords))
    if path.name == CONFIG and holds_run(path.parent):  # a run wrote it, and perhaps another's
        options.pop("trust", None)
        Origin.of(path, keywords.get("trust", False)).check(options, keywords, edited=options)
    return options


def read_config(path: str | Path, flags: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The options in a TOML or YAML file. `flags` pick the entry of an RL Zoo file."""
    return options_in(read_text(path), path, flags)


def options_in(text: str, path: str | Path, flags: Mapping[str, Any] = {}) -> dict[str, Any]:
    if not text.strip():
        raise UsageError(f"{path} is empty. Write options into it, or leave out --config.")
    is_yaml = Path(path).suffix.lower() in (".yml", ".yaml")
    table = (_read_yaml if is_yaml else _read_toml)(text, path)
    try:
        if is_yaml and is_zoo_file(table):
            options = zoo_options(table, dict(flags), path)
        else:
            options = read_options(_ungrouped(table))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    for name, value in options.items():
        # In double quotes, "runs\new" holds a line break and "C:\temp" a tab.
        if OPTIONS[name].kind == "path" and re.search("[\b\f\n\r\t]", value or ""):
            raise UsageError(f"{path}: {name} reads as {value!r}. {_BACKSLASHES}")
    if "config" in options:
        raise UsageError(f"{path}: a config file cannot name another. Remove its config line.")
    return options


def _ungrouped(table: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_heading = isinstance(value, dict) and key.lower() in _GROUPS
        for name, item in value.items() if is_heading else [(key, value)]:
            if name in flat:
                raise UsageError(f"{name} is given twice. Keep one.")
            flat[name] = item
    return flat


def _read_toml(text: str, path: str | Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place, lines = re.search(r"line (\d+)", str(error)), text.rstrip("\n").split("\n")
        line = lines[min(int(place[1]), len(lines)) - 1] if place else lines[-1]
        form = _YAML_NAME if re.match(r"\s*[\w/-]+:(\s|$)", line) else _TOML_FORM
        raise UsageError(
            f"{path} is not valid TOML: {error}. The line is {line.strip()[:80]!r}. "
            f"{_remedy(line) or form}"
        ) from None


def _read_yaml(text: str, path: str | Path) -> dict[str, Any]:
    from ruamel.yaml import YAML, YAMLError

    # YAML takes a non-breaking space after a colon for part of a word.
    if space := re.search(r"^[^#\n'\"]*:\u00a0.*", text, re.MULTILINE):
        raise UsageError(f"{path} has the line {space[0][:80]!r}. {_remedy(space[0])}")
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _yaml_constructor()
    try:
        table = reader.load(text)
    except (YAMLError, ValueError, TypeError, LookupError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = " ".join(str(getattr(error, "problem", None) or error).split())
        line = "".join(text.split("\n")[mark.line :][:1]) if mark else ""
        where = f" Line {mark.line + 1} is {line[:80]!r}." if mark and line else ""
        remedy = _remedy(line) or _YAML_FORM
        raise UsageError(f"{path} is not plain YAML: {cause}.{where} {remedy}") from None
    if not (table and isinstance(table, dict) and all(isinstance(key, str) for key in table)):
        raise UsageError(f"{path} holds no options. Write each as key: value.")
    return table


def _yaml_constructor() -> Any:
    from ruamel.yaml.constructor import ConstructorError, SafeConstructor

    class Constructor(SafeConstructor):
        def flatten_mapping(self, node: Any) -> None:
            """The library takes a forgotten value for null, and beside `<<` a repeated key too."""
            keys = []
            for key, value in node.value if node.merge is None else ():
                if key.value in keys or (value.value == "" and value.tag.endswith(":null")):
                    fault = "is given twice" if key.value in keys else "has no value"
                    raise ConstructorError(None, None, f"{key.value} {fault}", key.start_mark)
                keys.append(key.value)
                # In YAML 1.2 these are text, so `is_slippery: no` would be true to an environment.
                if value.id == "scalar" and not value.style and value.value.lower() in _SWITCHES:
                    value.tag = "tag:yaml.org,2002:bool"
            super().flatten_mapping(node)

        def construct_ordered_dict(self, node: Any) -> dict[Any, Any]:
            """As the RL Zoo saves the config.yml of a trained agent."""
            (pairs,) = self.construct_sequence(node, deep=True)
            return dict(pairs)

    for tag, construct in {
        "timestamp": Constructor.construct_yaml_str,
        "python/tuple": Constructor.construct_yaml_seq,
        "python/object/apply:collections.OrderedDict": Constructor.construct_ordered_dict,
    }.items():
        Constructor.add_constructor(f"tag:yaml.org,2002:{tag}", construct)
    return Constructor


def _remedy(line: str) -> str | None:
    """For what an editor or a web page has put into a line."""
    if re.search("[“”\u2018\u2019]", line):
        return "Use straight quotes."
    if line.lstrip().startswith("```"):
        return "Remove the Markdown fence around the options."
    if "\\" in line:
        return _BACKSLASHES
    if re.search("[\u00a0\u200b\u202f\ufeff]", line):
        return "Replace its invisible or non-breaking space with a plain one."
    return None


def storable(options: Config | Mapping[str, Any]) -> dict[str, Any]:
    """Options as plain values, with callables by name and without the run's location."""
    items = vars(options) if isinstance(options, Config) else options
    return {key: _plain(value) for key, value in items.items() if key not in LOCATION_OPTIONS}


def config_text(config: Config) -> str:
    # TOML has no null. Spelling it out keeps a preset from filling the gap when this is read.
    options = {key: "none" if v is None else v for key, v in shareable(storable(config)).items()}
    options["allow_unused"] = config.allow_unused
    try:
        return tomli_w.dumps(options)
    except TypeError:
        tables = (name for name in options if OPTIONS[name].kind == "table")
        return tomli_w.dumps(options | {name: json.dumps(options[name]) for name in tables})


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_plain(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    if value is None or isinstance(value, (str, bool, int, float)):
        return value
    return name_of(value)
