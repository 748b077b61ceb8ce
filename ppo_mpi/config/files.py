"""Options from users' files, and the config that a run stores."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli_w

from ppo_mpi.base.files import CONFIG, GIVEN, holds_run, read_json, read_text
from ppo_mpi.base.messages import log
from ppo_mpi.config.arguments import CALLED_WITH, stored_name
from ppo_mpi.config.literals import WORDS, literal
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
_JSON_FORM = 'Write {"lr": 0.5, "env": "text"}, with no comments and no comma after the last.'
_OTHER_NAME = "Write key = value; or, if the file is YAML or JSON, end its name in .yml or .json."
# Each with keys that tell it.
_OF_OTHER_PROGRAMS = {
    "a recipe for TRL or the Hugging Face Trainer": "model_name_or_path dataset_name reward_funcs "
    "num_generations max_completion_length per_device_train_batch_size num_train_epochs "
    "gradient_accumulation_steps lr_scheduler_type",
    "a config of Accelerate": "compute_environment distributed_type",
    "the config of a Hugging Face model": "architectures transformers_version peft_type",
    "a config of verl": "actor_rollout_ref",
    "a config of Axolotl": "base_model",
    "a config of Hydra": "hydra _target_",
    "a config of ML-Agents": "behaviors",
    "a config of rl_games": "params",
    "a config of rsl_rl": "num_steps_per_env",
    "the args.yml of an RL Zoo agent, whose config.yml can be read": "log_folder",
}
# A file with more options is a run's config.toml. Those of 0.1.0 have no allow_unused.
_MOST_TYPED = 100
# These leave a run's weights as they are, and the task that it is scored on.
INCIDENTAL_OPTIONS = (
    *(name for name, option in OPTIONS.items() if option.group == "Output" and not option.builds),
    *("checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "snapshots", "timeout"),
    *("check_env", "info_keys", "logged_samples"),
)


def incidental_to(options: dict[str, Any]) -> set[str]:
    """`info_keys` are not incidental where they decide what a hook is given."""
    has_hook = options.get("extra_reward") or options.get("advantages")
    return set(INCIDENTAL_OPTIONS) - ({"info_keys"} if has_hook else set())


def read_given(keywords: dict[str, Any]) -> dict[str, Any]:
    """Checked keywords, laid over the options of the file that they name."""
    if not (path := keywords.get("config")):
        return keywords
    table = _table_in(read_text(path), path)
    if Path(path).suffix.lower() in (".yml", ".yaml", ".json") and is_zoo_file(table):
        started_with = read_json(Path(run, GIVEN)) if (run := keywords.get("resume")) else {}
        with _naming(path):
            return zoo_options(table, keywords, path, started_with)
    options = revealed(_own_options(table, path))
    if Path(path).name == CONFIG and holds_run(Path(path).parent):  # perhaps another's run wrote it
        options.pop("trust", None)
        origin = Origin.of(Path(path), keywords.get("trust", False))
        origin.check(options, keywords, edited=options)
    for key, value in options.get("env_kwargs", {}).items():
        if isinstance(value, str) and re.fullmatch(r"(?i)true|false|-?\d+(\.\d+)?", value):
            log.warning(f"{path}: {key}={value!r} is quoted, so the environment gets it as text.")
    return _laid_over(options, keywords)


def _laid_over(file: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """A flag that overrules a line of the file also releases the lines that depend on that."""
    if curves := file.get("schedule"):
        fixed = {name for name in curves.keys() & flags.keys() if OPTIONS[name].kind == "float"}
        file = file | {"schedule": {k: curve for k, curve in curves.items() if k not in fixed}}
    now, before = (Config(**each).inert_options() for each in (file | flags, flags | file))
    released = now.keys() - before.keys() | {*flags.get("schedule", ())}
    if "allow_unused" not in file and len(file) > _MOST_TYPED:
        file, released = {"text_rules": 1} | file, set(file)
    allowed = released & file.keys() - flags.keys()
    allowed |= {*file.get("allow_unused", ()), *flags.get("allow_unused", ())}
    return file | flags | ({"allow_unused": tuple(sorted(allowed))} if allowed else {})


def read_config(path: str | Path) -> dict[str, Any]:
    """The options in a file of our own, such as a run's config.toml."""
    return options_in(read_text(path), path)


def options_in(text: str, path: str | Path) -> dict[str, Any]:
    return _own_options(_table_in(text, path), path)


def _table_in(text: str, path: str | Path) -> dict[str, Any]:
    if not text.strip():
        raise UsageError(f"{path} is empty. Write options into it, or leave out --config.")
    readers = {".yml": _read_yaml, ".yaml": _read_yaml, ".json": _read_json}
    table = readers.get(Path(path).suffix.lower(), _read_toml)(text, path)
    if not (isinstance(table, dict) and all(isinstance(key, str) for key in table)):
        raise UsageError(f"{path} holds no options. Write each as a key and its value.")
    for kind, keys in _OF_OTHER_PROGRAMS.items():
        for key in (key for key in keys.split() if key in table):
            raise UsageError(
                f"{path} is {kind}, by its key {key}. It cannot be read as options: write them "
                "under their names here, which --help lists."
            )
    return table


@contextmanager
def _naming(path: str | Path) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _own_options(table: dict[str, Any], path: str | Path) -> dict[str, Any]:
    with _naming(path):
        options = read_options(_ungrouped(table))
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
        form = _OTHER_NAME if re.match(r"\s*([\w/-]+:(\s|$)|\{)", line) else _TOML_FORM
        raise UsageError(
            f"{path} is not valid TOML: {error}. The line is {line.strip()[:80]!r}. "
            f"{_remedy(line) or form}"
        ) from None


def _read_json(text: str, path: str | Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"{key} is given twice")
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        line = text.split("\n")[error.lineno - 1] if isinstance(error, json.JSONDecodeError) else ""
        remedy = "Double each backslash in a path." if "\\" in line else _remedy(line)
        raise UsageError(f"{path} is not valid JSON: {error}. {remedy or _JSON_FORM}") from None


def _read_yaml(text: str, path: str | Path) -> Any:
    from ruamel.yaml import YAML, YAMLError

    # YAML takes a non-breaking space after a colon for part of a word.
    if space := re.search(r"^[^#\n'\"]*:\u00a0.*", text, re.MULTILINE):
        raise UsageError(f"{path} has the line {space[0][:80]!r}. {_remedy(space[0])}")
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _yaml_constructor()
    try:
        return reader.load(text)
    except (YAMLError, ValueError, TypeError, LookupError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = " ".join(str(getattr(error, "problem", None) or error).split())
        line = "".join(text.split("\n")[mark.line :][:1]) if mark else ""
        where = f" Line {mark.line + 1} is {line[:80]!r}." if mark and line else ""
        remedy = _remedy(line) or _YAML_FORM
        raise UsageError(f"{path} is not plain YAML: {cause}.{where} {remedy}") from None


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
                if value.id == "scalar" and not value.style and value.tag.endswith(":str"):
                    value.tag = "tag:yaml.org,2002:unquoted"
            super().flatten_mapping(node)

        def construct_unquoted(self, node: Any) -> Any:
            """To YAML 1.2, `no`, `None` and `(3, 4)` are text, and so true to an environment."""
            with suppress(ValueError):
                if node.value.lower() in WORDS or re.fullmatch(r"\(.*,.*\)", node.value):
                    return literal(node.value)
            return node.value

        def construct_ordered_dict(self, node: Any) -> dict[Any, Any]:
            """As the RL Zoo saves the config.yml of a trained agent."""
            (pairs,) = self.construct_sequence(node, deep=True)
            return dict(pairs)

    for tag, construct in {
        "unquoted": Constructor.construct_unquoted,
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
    return {
        key: _plain(value, key in CALLED_WITH)
        for key, value in items.items()
        if key not in LOCATION_OPTIONS
    }


def config_text(config: Config) -> str:
    # TOML has no null. Spelling it out keeps a preset from filling the gap when this is read.
    options = {key: "none" if v is None else v for key, v in shareable(storable(config)).items()}
    options["allow_unused"] = config.allow_unused
    try:
        return tomli_w.dumps(options)
    except TypeError:
        tables = (name for name in options if OPTIONS[name].kind == "table")
        return tomli_w.dumps(options | {name: json.dumps(options[name]) for name in tables})


def _plain(value: Any, takes_arguments: bool = False) -> Any:
    if takes_arguments and (isinstance(value, str) or callable(value)):
        return stored_name(value)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_plain(item, takes_arguments) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    if value is None or isinstance(value, (str, bool, int, float)):
        return value
    return name_of(value)
