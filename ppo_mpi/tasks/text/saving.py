"""Write the tuned model as a folder that `from_pretrained` loads."""

import copy
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import nn

from ppo_mpi.base.files import sync_path, write_json

_ADAPTER = "adapter"
# In a model's folder: the options by which `evaluate` scores it.
SCORING = "scoring.json"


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
