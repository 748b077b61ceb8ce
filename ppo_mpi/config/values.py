"""Read an option's name and value, however they were typed."""

import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

from ppo_mpi.config.literals import WORDS, literal
from ppo_mpi.config.options import LIVE_OPTIONS, OPTIONS, Option
from ppo_mpi.errors import UsageError, did_you_mean, verbatim

# From Stable-Baselines3 and its Zoo, CleanRL, RLlib, Tianshou, rsl_rl, rl_games and ppo_ewma.
_THEIRS = {
    "env": "env_id env_name gym_id task",
    "num_envs": "n_envs training_num num_actors",
    "rollout_steps": "n_steps num_steps nstep nsteps horizon horizon_length num_steps_per_env "
    "rollout_fragment_length unroll_length",
    "total_steps": "n_timesteps total_timesteps num_timesteps timesteps interacts_total",
    "batch_size": "minibatch_size mini_batch_size sgd_minibatch_size",
    "epochs": "n_epochs num_epochs update_epochs ppo_epochs noptepochs num_sgd_iter mini_epochs "
    "num_learning_epochs repeat_per_collect n_epoch_pi",
    "lr": "learning_rate step_size",
    "lr_schedule": "anneal_lr lr_decay",
    "gamma": "discount discount_factor",
    "gae_lambda": "lam lambda lambda_",
    "clip": "clip_range cliprange clip_coef clip_param clip_eps eps_clip e_clip",
    "value_clip": "clip_range_vf clip_vloss vf_clip_param",
    "ent_coef": "entropy_coef entropy_coeff entropy_cost entcoef",
    "vf_coef": "value_coef value_loss_coef vf_loss_coeff critic_coef vfcoef",
    "kl_coef": "kl_coeff kl_penalty",
    "max_grad_norm": "grad_clip grad_norm clip_grad_norm",
    "hidden": "net_arch policy_kwargs hidden_sizes hidden_size hidden_dims fcnet_hiddens",
    "activation": "activation_fn fcnet_activation",
    "log_std": "log_std_init",
    "normalize_obs": "normalize norm_obs normalize_input normalize_observations",
    "normalize_reward": "norm_reward rew_norm rnorm",
    "normalize_advantage": "norm_adv",
    "wrappers": "env_wrapper",
    "frame_stack": "n_stack",
    "recurrent": "use_lstm",
    "eval_every": "eval_freq",
    "eval_episodes": "n_eval_episodes",
    "checkpoint_every": "save_freq save_interval",
    "out": "log_dir logdir output_dir tensorboard_log",
}
_OURS = {theirs: ours for ours, names in _THEIRS.items() for theirs in names.split()}
_MINIBATCH_COUNTS = ("num_minibatches", "nminibatch", "nminibatches", "num_mini_batches")

_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_ENCLOSED = re.compile(r"""\[.*\]|\(.*,.*\)|\{.*\}|'.*'""", re.DOTALL)
# Numbers with a bare comma or an open bracket, or a value that runs into the next pair.
_GARBLED = re.compile(
    r"[(\[]?[-.\d]+(,[-.\d ]*)+|(?:[-+.\d_e]+|true|false)[,; ]+\w+=.*", re.IGNORECASE
)
# Quoted text, an opening bracket with the space before it, or any one character.
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"| ?\(|.""", re.DOTALL)
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_SCHEDULED = [name for name in LIVE_OPTIONS if OPTIONS[name].kind in ("int", "float")]


class _Unreadable(Exception):
    """Says what the value must be."""


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def option_hint(name: str, spell: Callable[[str], str] = str) -> str:
    """What to use in place of an unknown option, with a leading space."""
    if name in _MINIBATCH_COUNTS:
        return f" Give {spell('batch_size')}: num_envs × rollout_steps over that count."
    if name in _OURS:
        return f" Did you mean {spell(_OURS[name])}?"
    return did_you_mean(spell(name), map(spell, OPTIONS)) or " --help lists the options."


def as_typed(value: Any) -> str:
    """An option's value as its flag takes it."""
    if isinstance(value, dict):
        value = tuple(f"{key}={item}" for key, item in sorted(value.items()))
    if isinstance(value, tuple):
        return " ".join(map(str, value)) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def option_name(typed: str) -> str:
    """The option that a key means, whatever its letter case and hyphens."""
    name = re.sub(r"[-\s]", "_", typed.strip().lstrip("-").lower())
    if name not in OPTIONS:
        raise UsageError(f"Unknown option {typed!r}.{option_hint(name)}")
    return name


def read_options(typed: Mapping[str, Any]) -> dict[str, Any]:
    """Canonical names and checked values."""
    options: dict[str, Any] = {}
    for key, value in typed.items():
        name = option_name(key)
        if name in options:
            raise UsageError(f"{name} is given twice, once as {key!r}. Keep one.")
        options[name] = read_value(name, value)
    return options


def read_live_values(typed: dict[str, Any]) -> dict[str, Any]:
    values = read_options(typed)
    for name in values:
        if name not in LIVE_OPTIONS:
            raise UsageError(
                f"{name} cannot change in a live run. These can: {', '.join(LIVE_OPTIONS)}."
            )
    return values


def read_value(name: str, value: Any) -> Any:
    option = OPTIONS[name]
    if _is_none(value):
        if option.optional:
            return None
        if option.kind in ("table", "schedules", "words", "callables", "floats"):
            return _READERS[option.kind]([], option)
        if "none" not in option.choices:
            raise UsageError(f"{name} cannot be none. Give a value, or leave the option out.")
        value = "none"
    return _read(name, value, option)


def read_argument(name: str, text: str) -> Any:
    """One argument of a hook or an environment, read as a value in env_kwargs is."""
    try:
        return _typed(text)
    except _Unreadable as problem:
        raise UsageError(f"{name} {problem}") from None


def read_count(name: str, value: Any) -> int:
    """A whole number from 1 up that is no option, such as the ranks to start."""
    return _read(name, value, Option("", "int", "", low=1))


def _read(name: str, value: Any, option: Option) -> Any:
    try:
        return _READERS[option.kind](value, option)
    except _Unreadable as problem:
        raise UsageError(f"{name}={value!r} {problem}") from None


def _is_none(value: Any) -> bool:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]  # as a flag that takes several words gives it
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))


def _number(value: Any) -> Decimal:
    if hasattr(value, "item") and getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, str):
        text = value.strip().replace("−", "-")
        if _NUMBER.fullmatch(text):
            return Decimal(text)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = Decimal(value if isinstance(value, int) else float(value))
        if number.is_finite():
            return number
    raise _Unreadable("is not a finite number. Write it like 64, 0.5, 3e-4 or 1_000_000.")


def _whole(value: Any) -> int:
    number = _number(value)
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value.strip()):
        raise _Unreadable("has a point that may mark thousands. Write it like 1000 or 1_000.")
    if number != number.to_integral_value():
        raise _Unreadable("is not a whole number. Round it.")
    return int(number)


def _bounded(number: Any, option: Option) -> Any:
    if option.low is not None and number < option.low:
        raise _Unreadable(f"is too small. It must be at least {option.low:,}.")
    if option.above is not None and number <= option.above:
        raise _Unreadable(f"is too small. It must be above {option.above:,}.")
    if option.high is not None and number > option.high:
        raise _Unreadable(f"is too large. It must be at most {option.high:,}.")
    return number


def _int(value: Any, option: Option) -> int:
    return int(_bounded(_whole(value), option))


def _ints(value: Any, option: Option) -> tuple[int, ...]:
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str) and has_thousands(text, option):
            raise _Unreadable(
                "may have a comma inside a number. Write one like 1536 or 1_536, and put a space "
                "between two."
            )
    return _several(_int)(value, option)


def has_thousands(text: str, option: Option) -> bool:
    """Whether a comma between values may be inside one: 1,024 or 1,536, but no width is 64,128."""
    joined = (int(a + b) for a, b in re.findall(r"(?<![\d.])(\d{1,3}),(?=(\d{3})\b)", text))
    fits = option.kind == "ints" and any(number <= (option.high or 0) for number in joined)
    return fits or bool(re.search(r"\d,0\d", text))


def _float(value: Any, option: Option) -> float:
    number = float(_number(value))
    if math.isinf(number):
        raise _Unreadable("is too large. It must be at most 1e308.")
    return float(_bounded(number, option))


def _bool(value: Any, option: Option) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUTH:
        raise _Unreadable("must be true or false.")
    return _TRUTH[word]


def _text(value: Any, option: Option) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value.strip():
        raise _Unreadable("must be text, and not empty.")
    return verbatim(value)


def _path(value: Any, option: Option) -> str:
    path = _text(value, option)
    if "\0" in path:
        raise _Unreadable("has a null character, which no file name can. Remove it.")
    try:
        longest = max(map(len, os.fsencode(path).split(b"/")))
    except UnicodeEncodeError:
        raise _Unreadable("cannot be a file name in this locale. Set PYTHONUTF8=1.") from None
    if longest > 255:
        raise _Unreadable("has a name of more than 255 bytes. Shorten it.")
    return os.path.expanduser(path)


def _choice(value: Any, option: Option) -> str:
    word = str(value).strip().lower().replace("_", "-")
    if word not in option.choices:
        own = ", or module:name" if option.kind == "callable" else ""
        raise _Unreadable(f"must be one of: {', '.join(option.choices)}{own}.")
    return word


def _callable(value: Any, option: Option) -> Any:
    if callable(value):
        return value
    if option.several and isinstance(value, (list, tuple)) and value:
        items = tuple(_callable(item, replace(option, several=False)) for item in value)
        return items if len(items) > 1 else items[0]
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str):
        raise _Unreadable("must be a name, or a function that makes a new one on each call.")
    if option.choices and not re.search("[:<]", value):
        return _choice(value, option)
    return _text(value, option).strip()


def _schedule(value: Any, option: Option) -> str:
    return _curve("batch_size", value)


def _schedules(value: Any, option: Option) -> dict[str, str]:
    try:
        table = _table(value, option)
    except _Unreadable:
        raise _Unreadable("must name each option's points, such as clip=0:0.2,1e6:0.") from None
    curves = {}
    for key, curve in table.items():
        name = option_name(str(key))
        if name not in _SCHEDULED:
            raise _Unreadable(
                f"names {name}. These can follow a schedule: {', '.join(_SCHEDULED)}."
            )
        if name in curves:
            raise _Unreadable(f"names {name} twice. Keep one.")
        curves[name] = _curve(name, curve)
    return curves


def _curve(name: str, typed: Any) -> str:
    if isinstance(typed, str):
        typed = [part.split(":") for part in re.split(r"[,;]", typed.strip().rstrip(",;"))]
    pairs = list(typed.items()) if isinstance(typed, Mapping) else typed
    is_list = isinstance(pairs, (list, tuple)) and pairs
    if not (is_list and all(isinstance(p, (list, tuple)) and len(p) == 2 for p in pairs)):
        example = "0:256,50000:1024" if OPTIONS[name].kind == "int" else "0:0.2,1e6:0.1"
        raise _Unreadable(f"must give {name} as step:value pairs, such as {example}.")
    steps = [_whole(step) for step, _ in pairs]
    values: list[float] = []
    if steps != sorted(set(steps)) or steps[0] < 0:
        raise _Unreadable("must list env steps from 0 up, in rising order.")
    for _, number in pairs:
        # A clip range may close as a run goes on, though no run can start without one.
        closes = name in ("clip", "value_clip") and values and _number(number) == 0
        values.append(0.0 if closes else read_value(name, str(_number(number))))
    return ",".join(f"{step}:{value!r}" for step, value in zip(steps, values, strict=True))


def _policies(value: Any, option: Option) -> str | dict[str, str]:
    words = [value] if isinstance(value, str) else value
    if (
        isinstance(words, (list, tuple))
        and len(words) == 1
        and not re.search("[={]", str(words[0]))
    ):
        return _choice(words[0], option)
    try:
        table = _table(value, option)
    except _Unreadable:
        table = {}
    if not table or not all(
        isinstance(name, (str, int)) and str(name).strip() for name in table.values()
    ):
        raise _Unreadable("must be auto, separate, or pairs such as 'adversary_*=hunter' '*=prey'.")
    return {str(pattern): str(name) for pattern, name in table.items()}


def _table(value: Any, option: Option) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    words = [value] if isinstance(value, str) else value
    advice = """must be JSON such as '{"g": 9.8}', or pairs such as g=9.8."""
    if not isinstance(words, (list, tuple)) or not all(isinstance(w, str) for w in words):
        raise _Unreadable(advice)
    if words and words[0].lstrip().startswith("{"):
        if not isinstance(table := _typed(" ".join(words)), dict):
            raise _Unreadable(advice)
        return table
    if not all("=" in word for word in words):
        raise _Unreadable(advice)
    pairs = [word.split("=", 1) for word in words]
    if len(table := {key.strip(): _typed(text) for key, text in pairs}) < len(pairs):
        raise _Unreadable("has a key twice. Keep one.")
    return table


def _typed(text: str) -> Any:
    """A value as JSON or Python would read it. What neither reads as one is text."""
    word = text.strip().replace("−", "-")
    with suppress(ValueError):
        return json.loads(word)
    if word.lower() in WORDS:
        return WORDS[word.lower()]
    if _NUMBER.fullmatch(word) or _ENCLOSED.fullmatch(word):
        with suppress(ValueError):  # as for 007, which is a name
            return literal(word)
    if _GARBLED.fullmatch(word):
        raise _Unreadable(
            f"has {text!r}, which is no one value. Write 0.5, 10_000 or (3,4), give each pair as a "
            """word of its own, or mark text with quotes, as in 'key="3,4"'."""
        )
    return text


def _words(text: str) -> list[str]:
    """Split at commas and spaces, but not inside the brackets that hold a callable's arguments."""
    words, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += token.endswith("(") - (token == ")")
        if depth <= 0 and (token == "," or token.isspace()):
            words.append("")
        else:
            words[-1] += token
    return [word for word in words if word]


def _several(read: Callable[[Any, Option], Any]) -> Callable[[Any, Option], tuple[Any, ...]]:
    def read_all(value: Any, option: Option) -> tuple[Any, ...]:
        if isinstance(value, str) or not isinstance(value, Iterable):
            value = [value]
        items: list[Any] = []
        for item in value:
            items += _words(item) if isinstance(item, str) else [item]
        return tuple(read(item, option) for item in items)

    return read_all


_READERS: dict[str, Callable[[Any, Option], Any]] = {
    "int": _int,
    "float": _float,
    "bool": _bool,
    "text": _text,
    "path": _path,
    "choice": _choice,
    "callable": _callable,
    "schedule": _schedule,
    "schedules": _schedules,
    "policies": _policies,
    "table": _table,
    "ints": _ints,
    "floats": _several(_float),
    "words": _several(_text),
    "callables": _several(_callable),
}
