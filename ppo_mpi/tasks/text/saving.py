"""Write the tuned model as a folder that `from_pretrained` loads."""

import copy
import shutil
from itertools import chain
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import nn

from ppo_mpi.storage.files import sync_path

_ADAPTER = "adapter"


def save_model(lm: Any, tokenizer: Any, has_adapters: bool, folder: Path) -> None:
    """Whenever the job dies, `folder` is absent or holds a whole model."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        _write(lm, tokenizer, has_adapters, partial)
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


def _write(lm: Any, tokenizer: Any, has_adapters: bool, folder: Path) -> None:
    lm = _host_copy(lm)
    if has_adapters:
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
    tokenizer.save_pretrained(folder)


def _host_copy(lm: Any) -> Any:
    """In float32, and with no copy on the device, which may have no room for one.

    Merging changes the weights, and those in training all view one flat vector.
    """
    copies = {}
    for tensor in chain(lm.parameters(), lm.buffers()):
        moved = tensor.detach().to("cpu", copy=True)
        moved = moved.float() if moved.is_floating_point() else moved
        is_weight = isinstance(tensor, nn.Parameter)
        copies[id(tensor)] = nn.Parameter(moved, tensor.requires_grad) if is_weight else moved
    return copy.deepcopy(lm, copies)
