"""Load models and tokenizers through transformers, and write folders that it loads."""

import copy
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import nn

from ppo_mpi.base.files import sync_path, write_json
from ppo_mpi.errors import UsageError, import_extra
from ppo_mpi.parallel.process import environment_variable

_ADAPTER = "adapter"
# In a model's folder: the options by which `evaluate` scores it.
SCORING = "scoring.json"


@contextmanager
def hushed_libraries(show_downloads: bool) -> Iterator[None]:
    """Each rank would otherwise print the same notices and bars, and start a pool of threads."""
    own = import_extra("transformers", "text", "lm").logging
    hub = import_extra("huggingface_hub.utils", "text", "lm")
    with ExitStack() as undo:
        undo.enter_context(environment_variable("TOKENIZERS_PARALLELISM", "false"))
        for logging in own, hub.logging:
            undo.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
        if own.is_progress_bar_enabled():
            undo.callback(own.enable_progress_bar)
            own.disable_progress_bar()
            if show_downloads:
                hub.enable_progress_bars()
        yield


def load_tokenizer(option: str, name: str, trust_remote_code: bool) -> Any:
    while (base := adapter_base(option, name)) and not _file(name, "tokenizer_config.json"):
        name = base
    tokenizer = _load("AutoTokenizer", option, name, trust_remote_code)
    # Given a model's config and no vocabulary, transformers makes up an empty one.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(
            f"{option}={name!r} has no tokenizer. Add it with the tokenizer's save_pretrained."
        )
    return tokenizer


def load_config(option: str, name: str, trust_remote_code: bool) -> Any:
    if base := adapter_base(option, name):
        return load_config(f"{option}={name!r} is an adapter, whose base", base, trust_remote_code)
    return _load("AutoConfig", option, name, trust_remote_code)


def load_model(auto_class: str, option: str, name: str, trust_remote_code: bool) -> Any:
    """In float32, with dropout off. An adapter is merged into the model that it was made for."""
    if base := adapter_base(option, name):
        return _merged(load_model(auto_class, option, base, trust_remote_code), option, name)
    model, found = _load(
        auto_class, option, name, trust_remote_code, dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(found["missing_keys"]):
        raise UsageError(
            f"{option}={name!r} has no weights for {', '.join(missing[:3])}, which would start at "
            f"random. Name a model that was trained as an {auto_class}."
        )
    return model.eval()


def adapter_base(option: str, name: str) -> str | None:
    """The model that `name` adapts, if it holds an adapter and no model."""
    path = None if _file(name, "config.json") else _file(name, "adapter_config.json")
    if path is None:
        return None
    base = None
    with suppress(ValueError, AttributeError):
        base = json.loads(Path(path).read_bytes()).get("base_model_name_or_path")
    if not (base and isinstance(base, str)) or os.path.realpath(base) == os.path.realpath(name):
        raise UsageError(
            f"{option}={name!r} is an adapter that does not name its model. "
            "Set base_model_name_or_path in its adapter_config.json."
        )
    return base


def context_length(model_config: Any) -> int | None:
    length = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def _file(name: str, file: str) -> str | None:
    utils = import_extra("transformers.utils", "text", "lm")
    with suppress(OSError, ValueError):  # `_load` says what is wrong with the name
        return utils.cached_file(os.path.expanduser(name), file)
    return None


def _merged(model: Any, option: str, name: str) -> Any:
    peft = import_extra("peft", "text", "An adapter")
    try:
        with warnings.catch_warnings():
            # Weights that fit no layer would leave the model as it was.
            warnings.filterwarnings("error", message=".*missing adapter keys")
            adapted = peft.PeftModel.from_pretrained(model, os.path.expanduser(name))
        return adapted.merge_and_unload().requires_grad_(True).eval()
    except Exception as error:  # each kind of adapter has exception types of its own
        raise UsageError(
            f"{option}={name!r} cannot be merged into its model: {_reason(error)}. "
            "Name a LoRA adapter that was made for it."
        ) from error


def _reason(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".:")[:300]


def _load(auto_class: str, option: str, name: str, trust_remote_code: bool, **settings: Any) -> Any:
    loader = getattr(import_extra("transformers", "text", "lm"), auto_class)
    source = os.path.expanduser(name)
    if source.startswith(("/", "./", "../")) and not os.path.isdir(source):
        raise UsageError(f"{option}={name!r} is not a folder on this host. Check the path.")
    described = any(Path(source, f"{kind}config.json").is_file() for kind in ("", "adapter_"))
    if os.path.isdir(source) and not described:
        inner = Path(source, "model")
        remedy = f"Try {inner}." if inner.is_dir() else "Name a folder that save_pretrained wrote."
        raise UsageError(f"{option}={name!r} holds no config.json. {remedy}")
    try:
        # An explicit False: left unset, transformers asks on the terminal.
        return loader.from_pretrained(source, trust_remote_code=trust_remote_code, **settings)
    except Exception as error:  # each layer below has exception types of its own
        if not trust_remote_code and "trust_remote_code" in str(error):
            raise UsageError(
                f"{option}={name!r} comes with Python code of its own, which was not run. "
                "Read it; if you trust it, pass --trust-remote-code."
            ) from None
        raise UsageError(
            f"{option}={name!r} cannot be loaded by {auto_class}: {_reason(error)}. Check the "
            "name and the network, or name a folder that every host has."
        ) from error


@dataclass(frozen=True)
class Export:
    lm: Any
    tokenizer: Any
    has_adapters: bool
    # False if the starting model was itself merged from an adapter: ours would not fit its base.
    writes_adapters: bool
    scoring: dict[str, Any]


def save_model(export: Export, weights: Mapping[str, np.ndarray], folder: Path) -> None:
    """`weights` replace the model's own, by name. Whenever the job dies, `folder` is absent or
    holds a whole model."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        _write(export, weights, partial)
        files = [path for path in partial.rglob("*") if path.is_file()]
        for path in files:
            sync_path(path)
        if not folder.exists():
            partial.rename(folder)
        else:
            # A folder cannot be replaced at one stroke. Between saves only the weights differ, and
            # they are one file, which can.
            for path in files:
                target = folder / path.relative_to(partial)
                target.parent.mkdir(exist_ok=True)
                path.replace(target)
        sync_path(folder)
        sync_path(folder.parent)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write(export: Export, weights: Mapping[str, np.ndarray], folder: Path) -> None:
    lm = _host_copy(export.lm, weights)
    if export.has_adapters:
        if export.writes_adapters:
            lm.save_pretrained(folder / _ADAPTER, save_embedding_layers=False)
        lm = lm.merge_and_unload()
    # Models are published with settings that transformers loads but refuses to save, such as a
    # temperature without do_sample. They are written as they came.
    settings = getattr(lm, "generation_config", None)
    if settings is not None:
        lm.generation_config = type(settings)()
    lm.save_pretrained(folder, max_shard_size=2**62)
    if settings is not None:
        settings.to_json_file(folder / "generation_config.json")
    export.tokenizer.save_pretrained(folder)
    write_json(folder / SCORING, export.scoring)


def _host_copy(lm: Any, weights: Mapping[str, np.ndarray]) -> Any:
    """In float32, and with no copy on the device, which may have no room for one.

    Merging changes the weights, and those in training all view one flat vector.
    """
    copies = {}
    for name, tensor in chain(lm.named_parameters(), lm.named_buffers()):
        source = torch.from_numpy(weights[name]) if name in weights else tensor.detach()
        moved = source.to("cpu", copy=True)
        moved = moved.float() if moved.is_floating_point() else moved
        is_weight = isinstance(tensor, nn.Parameter)
        copies[id(tensor)] = nn.Parameter(moved, tensor.requires_grad) if is_weight else moved
    return copy.deepcopy(lm, copies)
