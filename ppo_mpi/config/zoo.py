"""Translate the hyperparameters of the RL Zoo, which are those of Stable-Baselines3's PPO."""

import re
from typing import Any

from ppo_mpi.base.messages import log
from ppo_mpi.config.literals import literal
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
_WITHOUT_COUNTERPART = ("use_sde", "sde_sample_freq", "callback", "vec_env_wrapper")
_ZOO_KEYS = (*_RENAMED, *_MAY_DECAY, *_TRANSLATED, *_WITHOUT_COUNTERPART)
_NAMED_ALIKE = {"gamma", "gae_lambda", "batch_size", "ent_coef", "vf_coef", "max_grad_norm"}
_NAMED_ALIKE |= {"normalize_advantage", "target_kl", "frame_stack", "env_kwargs", "env", "seed"}
# With these values, each asks for what happens here anyway.
_AS_HERE: dict[str, Any] = {
    **{"use_sde": False, "stats_window_size": 100, "clip_reward": 10, "epsilon": 1e-8},
    **{"enable_critic_lstm": True, "shared_lstm": False, "n_lstm_layers": 1},
    **{"noop_max": 30, "frame_skip": 4, "screen_size": 84, "net_arch": []},
    **{"share_features_extractor": True, "normalize_images": True},
}
_POLICIES = ("mlp", "cnn", "multiinput")
# Stable-Baselines3's defaults, where they differ from ours.
_DEFAULTS: dict[str, Any] = {"preset": "textbook", "num_envs": 1, "rollout_steps": 2048}
_DEFAULTS |= {"batch_size": 64, "epochs": 10}
_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
_RMSPROP_TF_LIKE = "stable_baselines3.common.sb2_compat.rmsprop_tf_like:RMSpropTFLike"


def is_zoo_file(table: dict[str, Any]) -> bool:
    """It has an entry for each environment, or is one such entry."""
    if _has_entries(table):
        is_entry = (re.fullmatch(r".+-v\d+|default|atari", name) for name in table)
        return any(is_entry) or any(map(_is_entry, table.values()))
    return _is_entry(table)


def _is_entry(table: dict[str, Any]) -> bool:
    """Many programs have a learning_rate, so that counts only among the Zoo's own keys."""
    is_all_zoo = table.keys() <= {*_ZOO_KEYS, *_NAMED_ALIKE} and table.keys() & {*_ZOO_KEYS}
    return bool(is_all_zoo or table.keys() & {"n_timesteps", "n_envs", "n_steps", "policy_kwargs"})


def zoo_options(
    table: dict[str, Any], flags: dict[str, Any], path: object, started_with: dict[str, Any]
) -> dict[str, Any]:
    """The options for the environment that `flags` name, with those flags laid over them.

    `started_with` is what the run was first given, if this is a resume.
    """
    name, entry = _entry_for(table, flags.get("env"), path) if _has_entries(table) else ("", table)
    if not (name or "env" in flags or "env" in entry):
        raise UsageError("it is an RL Zoo entry that names no environment. Give it with --env.")
    translation, allowed = _Translation(dict(entry), flags), flags.get("allow_unused", ())
    unmatched = {key: value for key, value in translation.unmatched.items() if key not in allowed}
    options = translation.options | ({"env": name} if name else {})
    if started_with:
        if dropped := [*unmatched, *_drop_what_is_late(options, started_with)]:
            log.warning(f"{path}: the run began without {', '.join(dropped)}, and goes on so.")
    elif unmatched:
        listed = ", ".join(f"{key}={value}" for key, value in unmatched.items())
        hint = did_you_mean(next(iter(unmatched)), {*_ZOO_KEYS, *_NAMED_ALIKE} - unmatched.keys())
        raise UsageError(
            f"PPO here has no counterpart of {listed}.{hint} To train without, name "
            f"{', '.join(unmatched)} in --allow-unused."
        )
    if not name and entry.keys() - _NAMED_ALIKE == {"learning_rate"}:
        log.warning(f"{path} is read as an RL Zoo entry, over the defaults of Stable-Baselines3.")
    # One entry may serve many environments, as a preset does.
    joined: dict[str, Any] = {"allow_unused": (*allowed, *sorted(options.keys() - flags.keys()))}
    if flags.get("schedule"):
        joined["schedule"] = options.get("schedule", {}) | flags["schedule"]
    return options | flags | joined


def _drop_what_is_late(options: dict[str, Any], started_with: dict[str, Any]) -> list[str]:
    """Remove and name what only a start can set. Version 0.1.0 read fewer of an entry's keys."""
    late = [n for n in options if OPTIONS[n].change == "never" and n not in started_with]
    curves, first = options.pop("schedule", {}), started_with.get("schedule", {})
    for name in late:
        del options[name]
    if kept := {name: curve for name, curve in curves.items() if name in first}:
        options["schedule"] = kept
    return late + [f"the decay of {name}" for name in curves if name not in kept]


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
        self.unmatched: dict[str, Any] = {}
        self._flags = flags
        decaying = {key: entry.pop(key) for key in _MAY_DECAY if key in entry}
        entry.pop("sde_sample_freq", None)  # use_sde answers for it
        self._policy(entry.pop("policy", "MlpPolicy"), entry.pop("policy_kwargs", None), entry)
        self._normalize(entry.pop("normalize", False))
        self._wrappers(entry.pop("env_wrapper", None) or [])
        monitor = _table(entry.pop("monitor_kwargs", None), "monitor_kwargs")
        self._take(monitor, info_keywords="info_keys")
        self._go_without(monitor)
        self._take(entry, **_RENAMED, **{name: name for name in OPTIONS})
        self._go_without(entry)
        self.options = options = read_options(self.options)
        if options.get("target_kl"):
            options["target_kl"] *= 1.5  # where Stable-Baselines3 stops
        for key, value in decaying.items():
            self._constant_or_linear(key, value)
        sizes = options | flags
        largest = sizes["num_envs"] * sizes["rollout_steps"] * sizes.get("replay_iterations", 1)
        options["batch_size"] = min(options["batch_size"], largest)

    def _take(self, table: dict[str, Any], **ours: str) -> None:
        self.options |= {name: table.pop(key) for key, name in ours.items() if key in table}

    def _go_without(self, table: dict[Any, Any]) -> None:
        self.unmatched |= {str(k): v for k, v in table.items() if v != _AS_HERE.get(k, ...)}

    def _constant_or_linear(self, key: str, value: Any) -> None:
        name, is_linear = _MAY_DECAY[key], isinstance(value, str) and value.startswith("lin_")
        self.options[name] = read_value(name, value[4:] if is_linear else value)
        given = self.options | self._flags
        if not is_linear or given[name] is None or name in self._flags.get("schedule", {}):
            return
        if name == "lr" and "lr_schedule" in self._flags:
            return
        if not (steps := given.get("total_steps", Config.total_steps)):
            self.unmatched[key] = f"{value} in a run with no total_steps"
        elif name == "lr":
            self.options["lr_schedule"] = "linear"
        else:
            decay = read_value("schedule", {name: {0: given[name], steps: 0}})
            self.options["schedule"] = self.options.get("schedule", {}) | decay

    def _policy(self, policy: Any, typed: Any, entry: dict[str, Any]) -> None:
        kind, has_model = str(policy).lower().removesuffix("policy"), "model" in self._flags
        if kind.removesuffix("lstm") not in _POLICIES and not has_model:
            raise UsageError(
                f"policy={policy} has no counterpart. Write MlpPolicy, or give a --model."
            )
        options, settings = self.options, _table(typed, "policy_kwargs")
        if kind.endswith("lstm"):
            options |= {"recurrent": "lstm", "rollout_steps": 128, "batch_size": 128}
            options["memory_size"] = settings.pop("lstm_hidden_size", 256)
        # These shape only the noise of gSDE, and with it so does log_std_init.
        for key in "full_std", "use_expln", *["log_std_init"] * bool(entry.get("use_sde")):
            settings.pop(key, None)
        self._take(settings, log_std_init="log_std", ortho_init="orthogonal_init")
        self._optimizer(settings)
        if has_model:  # it stands for all that describes the layers
            return
        if kind.startswith("cnn"):
            options["encoder"] = "nature"
            settings.pop("activation_fn", None)  # of net_arch, the layers after the encoder
        if kind == "mlp":  # its extractor only flattens, so sharing it changes nothing
            settings.pop("share_features_extractor", None)
        if "activation_fn" in settings:
            self._activation(str(settings.pop("activation_fn")))
        if "net_arch" in settings and not kind.startswith("cnn"):
            self._widths(settings.pop("net_arch"))
        self._go_without(settings)

    def _optimizer(self, settings: dict[str, Any]) -> None:
        typed, given = settings.pop("optimizer_class", None), settings.pop("optimizer_kwargs", None)
        if "optimizer" in self._flags:
            return
        keywords = _table(given, "optimizer_kwargs")
        module, _, name = str(typed or "Adam").rpartition(".")
        of_torch = module in ("", "optim", "th.optim", "torch.optim")
        if of_torch and name == "Adam" and keywords.keys() <= {"eps"}:
            # Stable-Baselines3 has our default only while it is given no optimizer_kwargs.
            self.options |= {} if given is None else {"adam_epsilon": keywords.get("eps", 1e-8)}
            return
        named = f"{'torch.optim' if of_torch else module}:{name}"
        self.options["optimizer"] = _call(
            _RMSPROP_TF_LIKE if name == "RMSpropTFLike" else named, keywords
        )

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
        self._take(settings, clip_obs="clip_obs")
        settings.pop("gamma", None)  # the Zoo puts the algorithm's in its place
        self._go_without(settings)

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
                log.warning("Unlike AtariWrapper, atari_preprocessing leaves FIRE to the policy.")
                self._go_without(arguments)
            else:
                wrapper = _call(":".join(name.rsplit(".", 1)), arguments)
                self.options.setdefault("wrappers", []).append(wrapper)


def _call(name: str, keywords: dict[str, Any]) -> str:
    listed = ", ".join(f"{key}={value!r}" for key, value in keywords.items())
    return f"{name}({listed})" if listed else name


def _table(typed: Any, key: str) -> dict[Any, Any]:
    """From YAML's own mapping, or from a Python expression, which is parsed and never run."""
    try:
        value = literal(" ".join(typed.split())) if isinstance(typed, str) else typed
    except ValueError:
        value = ...
    if value is not None and not isinstance(value, dict):
        raise UsageError(
            f"{key}={typed!r} cannot be read. It must be a dict(...) of numbers, text, lists and "
            "names such as nn.ReLU: no code in it is run."
        )
    return dict(value or {})
