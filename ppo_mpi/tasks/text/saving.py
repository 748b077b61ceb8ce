"""Write the tuned model as a folder that `from_pretrained` loads."""

import copy
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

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
    # A copy: merging changes the weights, and those in training all view one flat vector.
    lm = copy.deepcopy(lm).float()
    if has_adapters:
        lm.save_pretrained(folder / _ADAPTER, save_embedding_layers=False)
        lm = lm.merge_and_unload()
    lm.save_pretrained(folder, max_shard_size=2**62)
    tokenizer.save_pretrained(folder)
