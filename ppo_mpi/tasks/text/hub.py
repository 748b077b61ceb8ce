"""Load models and tokenizers through transformers, and write folders that it loads."""

import copy
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from torch import nn

from ppo_mpi.base.files import read_json, sync_path, write_json
from ppo_mpi.errors import UsageError, import_extra
from ppo_mpi.parallel.process import environment_variable

_ADAPTER, _ADAPTER_CONFIG = "adapter", "adapter_config.json"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
# The last layer of a classifier, as the architectures name it.
_HEADS = (".score.weight", ".classifier.weight", ".out_proj.weight")
# In a model's folder: the options by which `evaluate` scores it.
SCORING = "scoring.json"


class Source(NamedTuple):
    """A folder or a hub name, and the option that gave it."""

    option: str
    name: str
    trust_remote_code: bool = False
    # Under text_rules 1, an adapter on one of two tied layers changes both, and one that lies
    # beside its model's weights stays unmerged and frozen. Stored checkpoints depend on that.
    rules: int = 2

    def __str__(self) -> str:
        return f"{self.option}={self.name!r}"

    @property
    def path(self) -> str:
        return os.path.expanduser(self.name)

    @property
    def holds_adapter(self) -> bool:
        return self.file(_ADAPTER_CONFIG) is not None

    def file(self, name: str) -> Path | None:
        utils = import_extra("transformers.utils", "text", "lm")
        with suppress(OSError, ValueError):  # `_load` says what is wrong with the name
            return Path(found) if (found := utils.cached_file(self.path, name)) else None
        return None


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


def load_tokenizer(source: Source) -> Any:
    while (base := _base(source)) and not source.file("tokenizer_config.json"):
        source = base
    tokenizer = _load("AutoTokenizer", source)
    # Given a model's config and no vocabulary, transformers makes up an empty one.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{source} has no tokenizer. Add it with the tokenizer's save_pretrained.")
    return tokenizer


def load_config(source: Source) -> Any:
    config = load_config(base) if (base := _base(source)) else _load("AutoConfig", source)
    if source.holds_adapter:
        # A classifier's adapter brings its own last layer, which the base's config does not know.
        own = read_json(path) if (path := source.file("config.json")) else {}
        for setting in own.keys() & {"problem_type", "pad_token_id"}:
            setattr(config, setting, own[setting])
        if "id2label" in own:
            config.id2label = {int(index): label for index, label in own["id2label"].items()}
        for key, shape in _adapter_shapes(source).items():
            if key.endswith(_HEADS):
                config.num_labels = shape[0]
    # Another value may name a kernel on the hub, which is code, or one that needs half precision.
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation = None
    return config


def load_model(auto_class: str, source: Source) -> Any:
    """In float32, with dropout off. An adapter is merged into the model that it was made for."""
    if source.rules == 1 and source.holds_adapter and not _base(source):
        return _load(auto_class, source, dtype=torch.float32).eval()
    model, missing = _assembled(auto_class, source, load_config(source))
    if missing:
        raise UsageError(
            f"{source} has no weights for {', '.join(sorted(missing)[:3])}, which would "
            f"start at random. Name a model that was trained as an {auto_class}."
        )
    return model.eval()


def _base(source: Source) -> Source | None:
    """The model that it adapts, if it holds an adapter and no model."""
    path = source.file(_ADAPTER_CONFIG)
    if not path or any(any(Path(source.path).glob(pattern)) for pattern in _WEIGHTS):
        return None
    base = read_json(path).get("base_model_name_or_path")
    if not (base and isinstance(base, str)) or Path(base).resolve() == Path(source.path).resolve():
        raise UsageError(
            f"{source} is an adapter that does not name its model. "
            "Set base_model_name_or_path in its adapter_config.json."
        )
    return source._replace(option=f"{source} is an adapter, whose base", name=base)


def _assembled(auto_class: str, source: Source, config: Any) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that no file gave it."""
    if base := _base(source):
        model, missing = _assembled(auto_class, base, config)
    else:
        settings = {"config": config, "dtype": torch.float32, "ignore_mismatched_sizes": True}
        with _without_adapter(source) as alone:
            model, found = _load(auto_class, alone, output_loading_info=True, **settings)
        missing = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
    if not source.holds_adapter:
        return model, missing
    shapes = _adapter_shapes(source)
    return _merged(model, source, shapes), {key for key in missing if f".{key}" not in shapes}


@contextmanager
def _without_adapter(source: Source) -> Iterator[Source]:
    """Given both, transformers would load the adapter too, unmerged and with all else frozen."""
    if not source.holds_adapter:
        yield source
        return
    with tempfile.TemporaryDirectory() as view:
        for path in Path(source.path).resolve().iterdir():
            if path.name != _ADAPTER_CONFIG:
                Path(view, path.name).symlink_to(path)
        yield source._replace(name=view)


def context_length(model_config: Any) -> int | None:
    length = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def _adapter_shapes(source: Source) -> dict[str, torch.Size]:
    """By the weights' names in the model, each with a dot before it."""
    with _adapter_faults(source) as peft:
        weights = peft.load_peft_weights(source.path, device="cpu")
    return {
        key.removeprefix("base_model.model").replace(".base_layer", ""): tensor.shape
        for key, tensor in weights.items()
    }


def _merged(model: Any, source: Source, shapes: Mapping[str, torch.Size]) -> Any:
    embedding = model.get_input_embeddings()
    path = next(path for path, layer in model.named_modules() if layer is embedding)
    with _adapter_faults(source) as peft:
        # An adapter that was trained with new tokens holds all the embeddings.
        if (shape := shapes.get(f".{path}.weight")) and shape != embedding.weight.shape:
            model.resize_token_embeddings(shape[0], mean_resizing=False)
        settings = peft.PeftConfig.from_pretrained(source.path)
        settings.megatron_config = None  # with it, peft imports a module that the file names
        adapted = peft.PeftModel.from_pretrained(model, source.path, config=settings)
        # A weight may serve two layers, as tied embeddings do, and an adapter changes only its own.
        for layer in (it.get_base_layer() for it in adapted.modules() if hasattr(it, "base_layer")):
            if source.rules > 1 and isinstance(getattr(layer, "weight", None), nn.Parameter):
                layer.weight = nn.Parameter(layer.weight.detach().clone())
        model = adapted.merge_and_unload().requires_grad_(True)
    head = model.get_output_embeddings()
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        for config in model.config, model.config.get_text_config():
            config.tie_word_embeddings = False
    return model


@contextmanager
def _adapter_faults(source: Source) -> Iterator[Any]:
    """Yields peft."""
    peft = import_extra("peft", "text", "An adapter")
    try:
        with warnings.catch_warnings(action="ignore"):
            # Weights that fit no layer would leave the model as it was.
            warnings.filterwarnings("error", message=".*(missing adapter keys|unexpected.*lora_)")
            yield peft
    except Exception as error:  # each kind of adapter has exception types of its own
        fault = f"{source} cannot be merged into its model: {_reason(error)}."
        raise UsageError(f"{fault} Name a LoRA adapter that was made for it.") from error


def _reason(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".:")[:300]


def _load(auto_class: str, source: Source, **settings: Any) -> Any:
    loader = getattr(import_extra("transformers", "text", "lm"), auto_class)
    path, trusted = source.path, source.trust_remote_code
    if path.startswith(("/", "./", "../")) and not os.path.isdir(path):
        raise UsageError(f"{source} is not a folder on this host. Check the path.")
    described = any(Path(path, f"{kind}config.json").is_file() for kind in ("", "adapter_"))
    if os.path.isdir(path) and not described:
        inner = Path(path, "model")
        remedy = f"Try {inner}." if inner.is_dir() else "Name a folder that save_pretrained wrote."
        raise UsageError(f"{source} holds no config.json. {remedy}")
    try:
        # An explicit False: left unset, transformers asks on the terminal.
        return loader.from_pretrained(path, trust_remote_code=trusted, **settings)
    except Exception as error:  # each layer below has exception types of its own
        if not trusted and "trust_remote_code" in str(error):
            raise UsageError(
                f"{source} comes with Python code of its own, which was not run. "
                "Read it; if you trust it, pass --trust-remote-code."
            ) from None
        raise UsageError(
            f"{source} cannot be loaded by {auto_class}: {_reason(error)}. Check the "
            "name and the network, or name a folder that every host has."
        ) from error


class Export(NamedTuple):
    lm: Any
    tokenizer: Any
    # If the starting model was itself merged from an adapter, ours would not fit its base.
    began_adapted: bool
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
    if hasattr(lm, "merge_and_unload"):
        if not export.began_adapted:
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
