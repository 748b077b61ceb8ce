"""Translate the hyperparameters of the RL Zoo, which are those of Stable-Baselines3's PPO."""

import ast
from typing import Any

from ppo_mpi.base.messages import log
from ppo_mpi.config.options import OPTIONS, Config
from ppo_mpi.config.values import read_options, read_value
from ppo_mpi.errors import UsageError, did_you_mean

_RENAMED = {
    "n_envs": "num_envs",
    "n_steps": "rollout_steps",
    "n_epochs": "epochs",
    "n_timesteps": "total_steps",
}
_MAY_DECAY = {"learning_rate": "lr", "clip_range": "clip", "clip_range_vf": "value_clip"}
_TRANSLATED = ("policy", "policy_kwargs", "normalize", "env_wrapper", "monitor_kwargs")
# A run goes on without these, since they change neither the task nor the shape of the network.
_UNMATCHED = ("use_sde", "sde_sample_freq", "callback", "stats_window_size", "tensorboard_log")
_UNMATCHED_IN_POLICY = ("ortho_init", "full_std", "use_expln", "optimizer_class")
_POLICIES = ("mlp", "cnn", "multiinput")
_ZOO_KEYS = (*_RENAMED, *_MAY_DECAY, *_TRANSLATED, *_UNMATCHED)
# Stable-Baselines3's defaults, where they differ from ours.
_DEFAULTS = {"preset": None, "num_envs": 1, "rollout_steps": 2048, "batch_size": 64, "epochs": 10}
_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"


def is_zoo_file(table: dict[str, Any]) -> bool:
    """It has an entry for each environment, or is one such entry."""
    values = table.values()
    entries = [v for v in values if isinstance(v, dict)] if _has_entries(table) else [table]
    return any(key in _ZOO_KEYS and key not in OPTIONS for entry in entries for key in entry)


def zoo_options(table: dict[str, Any], flags: dict[str, Any], path: object) -> dict[str, Any]:
    """The options for the environment that `flags` name. Those flags will be laid over them."""
    name, entry = _entry_for(table, flags.get("env"), path) if _has_entries(table) else ("", table)
    if not (name or "env" in flags or "env" in entry):
        raise UsageError("it does not name its environment. Give it with --env.")
    translation = _Translation(dict(entry), flags)
    if unmatched := ", ".join(translation.unmatched):
        log.warning(f"{path}: These have no counterpart, and the run goes without: {unmatched}.")
    return translation.options | ({} if "env" in flags or not name else {"env": name})


def _has_entries(table: dict[str, Any]) -> bool:
    is_entry = (isinstance(v, dict) and k not in (*_ZOO_KEYS, *OPTIONS) for k, v in table.items())
    return all(is_entry)


def _entry_for(table: dict[str, Any], env: Any, path: object) -> tuple[str, Any]:
    ids = [name for name in table if name not in ("default", "atari")]
    if env is None and len(ids) == 1:
        return ids[0], table[ids[0]]
    if env is None:
        some = ", ".join(list(table)[:5])
        raise UsageError(f"it has several entries, such as {some}. Pick one with --env.")
    own = env.rpartition(":")[2] if isinstance(env, str) else "a factory"
    if own in table:
        return own, table[own]
    if "atari" in table and (own.startswith("ALE/") or "NoFrameskip-" in own):
        return "atari", table["atari"]
    versions = [name for name in ids if name.rpartition("-v")[0] == own.rsplit("-v", 1)[0]]
    for name in [*sorted(versions, reverse=True), *({"default"} & table.keys())]:
        log.warning(f"{path}: It has no entry for {own}, so that for {name} is used.")
        return name, table[name]
    raise UsageError(f"it has no entry for {own}, and no default.{did_you_mean(own, ids)}")


class _Translation:
    def __init__(self, entry: dict[str, Any], flags: dict[str, Any]) -> None:
        self.options: dict[str, Any] = dict(_DEFAULTS)
        self.unmatched: list[str] = []
        self._flags = flags
        decaying = {ours: entry.pop(key) for key, ours in _MAY_DECAY.items() if key in entry}
        self._policy(entry.pop("policy", "MlpPolicy"), entry.pop("policy_kwargs", None), entry)
        self._normalize(entry.pop("normalize", False))
        self._wrappers(entry.pop("env_wrapper", None) or [])
        monitor = _table(entry.pop("monitor_kwargs", None), "monitor_kwargs")
        if "info_keywords" in monitor:
            self.options["info_keys"] = monitor.pop("info_keywords")
        self._go_without(monitor, tuple(monitor))
        self._go_without(entry, _UNMATCHED)
        if unknown := [str(key) for key in entry if key not in (*_RENAMED, *OPTIONS)]:
            hint = did_you_mean(unknown[0], (*_ZOO_KEYS, *OPTIONS))
            raise UsageError(
                f"PPO here has no counterpart of {', '.join(unknown)}.{hint} Use a copy of the "
                "file without."
            )
        self.options |= {_RENAMED.get(key, key): value for key, value in entry.items()}
        self.options = options = read_options(self.options)
        if options.get("target_kl"):
            options["target_kl"] *= 1.5  # where Stable-Baselines3 stops
        for name, value in decaying.items():
            self._constant_or_linear(name, value)
        sizes = options | flags
        largest = sizes["num_envs"] * sizes["rollout_steps"] * sizes.get("replay_iterations", 1)
        options["batch_size"] = min(options["batch_size"], largest)

    def _go_without(self, table: dict[str, Any], keys: tuple[str, ...]) -> None:
        for key in (key for key in keys if key in table):
            value = table.pop(key)
            if (key, value) not in (
                ("use_sde", False),
                ("ortho_init", True),
                ("sde_sample_freq", -1),
            ):
                self.unmatched.append(f"{key}={value}")

    def _constant_or_linear(self, name: str, value: Any) -> None:
        is_linear = isinstance(value, str) and value.startswith("lin_")
        self.options[name] = read_value(name, value[4:] if is_linear else value)
        given = self.options | self._flags
        if not is_linear or name in self._flags.get("schedule", {}):
            return
        if not (steps := given.get("total_steps", Config.total_steps)):
            self.unmatched.append(f"{value} as a decay, which needs total_steps")
        elif name == "lr":
            self.options["lr_schedule"] = "linear"
        elif name == "value_clip" or "schedule" in self._flags:
            self.unmatched.append(f"{value} as a decay of {name}")
        else:
            self.options["schedule"] = read_value("schedule", {name: {0: given[name], steps: 0}})

    def _policy(self, policy: Any, typed: Any, entry: dict[str, Any]) -> None:
        kind = str(policy).lower().removesuffix("policy")
        if kind.removesuffix("lstm") not in _POLICIES and "model" not in self._flags:
            raise UsageError(
                f"policy={policy} has no counterpart. Write MlpPolicy, or give a --model."
            )
        options, settings = self.options, _table(typed, "policy_kwargs")
        if kind.endswith("lstm"):
            options |= {"recurrent": "lstm", "rollout_steps": 128, "batch_size": 128}
            options["memory_size"] = settings.pop("lstm_hidden_size", 256)
            self._go_without(settings, ("enable_critic_lstm", "shared_lstm", "n_lstm_layers"))
        if kind.startswith("cnn"):
            options["encoder"] = "nature"
            self._go_without(settings, ("net_arch", "activation_fn"))  # layers after the encoder
        if entry.get("use_sde"):  # it then scales each weight of the noise, not the action
            self._go_without(settings, ("log_std_init",))
        if "log_std_init" in settings:
            options["log_std"] = settings.pop("log_std_init")
        if "activation_fn" in settings:
            self._activation(str(settings.pop("activation_fn")))
        if "net_arch" in settings:
            self._widths(settings.pop("net_arch"))
        optimizer = _table(settings.pop("optimizer_kwargs", None), "optimizer_kwargs")
        if "eps" in optimizer:
            options["adam_epsilon"] = optimizer.pop("eps")
        self._go_without(optimizer, tuple(optimizer))
        self._go_without(settings, _UNMATCHED_IN_POLICY)
        if settings and "model" not in self._flags:
            raise UsageError(
                f"policy_kwargs has {', '.join(map(str, settings))}, with no counterpart. Give a "
                "network with --model, or use a copy of the file without."
            )
        self._go_without(settings, tuple(settings))

    def _activation(self, typed: str) -> None:
        choices, name = OPTIONS["activation"].choices, typed.rpartition(".")[2].lower()
        if name in choices:
            self.options["activation"] = name
        elif "activation" not in self._flags:
            raise UsageError(
                f"activation_fn={typed} has no counterpart. Pass --activation {'|'.join(choices)}."
            )

    def _widths(self, layers: Any) -> None:
        inner = layers[0] if isinstance(layers, list) and len(layers) == 1 else layers
        if isinstance(inner, dict) and inner.keys() == {"pi", "vf"}:
            if inner["pi"] != inner["vf"]:
                self.options["value_hidden"] = inner["vf"]
            layers = inner["pi"]
        if isinstance(layers, (list, tuple)) and all(isinstance(width, int) for width in layers):
            self.options["hidden"] = layers
        elif "hidden" not in self._flags:
            raise UsageError(f"net_arch={layers} has no counterpart. Give widths with --hidden.")

    def _normalize(self, typed: Any) -> None:
        if not isinstance(typed, dict) and str(typed).lower() in ("false", "none"):
            return
        settings = {} if str(typed).lower() == "true" else _table(typed, "normalize")
        self.options["normalize_obs"] = settings.pop("norm_obs", True)
        self.options["normalize_reward"] = settings.pop("norm_reward", True)
        self._go_without(settings, tuple(settings))

    def _wrappers(self, typed: Any) -> None:
        for item in typed if isinstance(typed, list) else [typed]:
            is_call = isinstance(item, dict) and len(item) == 1
            name, arguments = next(iter(item.items())) if is_call else (item, None)
            if not (isinstance(name, str) and "." in name):
                raise UsageError(
                    f"env_wrapper has {item!r}. Write module.Class, and indent its arguments."
                )
            arguments = _table(arguments, name)
            if name == _ATARI_WRAPPER:
                self.options["atari_preprocessing"] = True
                self.options["episodic_life"] = arguments.pop("terminal_on_life_loss", True)
                self.options["clip_reward"] = 1 if arguments.pop("clip_reward", True) else None
                self.unmatched.append("AtariWrapper's FIRE at each reset")
                self._go_without(arguments, tuple(arguments))
            else:
                call = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
                wrapper = ":".join(name.rsplit(".", 1)) + (f"({call})" if call else "")
                self.options.setdefault("wrappers", []).append(wrapper)


def _table(typed: Any, key: str) -> dict[Any, Any]:
    """From YAML's own mapping, or from a Python expression, which is parsed and never run."""
    try:
        value = (
            _value(ast.parse(" ".join(typed.split()), mode="eval").body)
            if isinstance(typed, str)
            else typed
        )
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        value = ...
    if value is not None and not isinstance(value, dict):
        raise UsageError(
            f"{key}={typed!r} cannot be read. It must be a dict(...) of numbers, text, lists and "
            "names such as nn.ReLU: no code in it is run."
        )
    return dict(value or {})


def _value(node: Any) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[]) if all(k.arg for k in node.keywords):
            return {item.arg: _value(item.value) for item in node.keywords}
        case ast.Dict():
            return {_value(k): _value(v) for k, v in zip(node.keys, node.values, strict=True)}
        case ast.List() | ast.Tuple():
            return [_value(item) for item in node.elts]
        case ast.BinOp(left=ast.List(), op=ast.Mult(), right=ast.Constant(value=int(count))) if (
            count < 100
        ):
            return _value(node.left) * count
        case ast.Name():
            return node.id
        case ast.Attribute(value=ast.Name() | ast.Attribute()):
            return f"{_value(node.value)}.{node.attr}"
    return ast.literal_eval(node)
