"""Load models and tokenizers through transformers, by name or from a folder."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from ppo_mpi.errors import UsageError, import_extra
from ppo_mpi.parallel.threads import environment_variable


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
    tokenizer = _load("AutoTokenizer", option, name, trust_remote_code)
    # Given a model's config and no vocabulary, transformers makes up an empty one.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(
            f"{option}={name!r} has no tokenizer. Add it with the tokenizer's save_pretrained."
        )
    return tokenizer


def load_config(option: str, name: str, trust_remote_code: bool) -> Any:
    return _load("AutoConfig", option, name, trust_remote_code)


def load_model(auto_class: str, option: str, name: str, trust_remote_code: bool) -> Any:
    """In float32, with dropout off."""
    model, found = _load(
        auto_class, option, name, trust_remote_code, dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(found["missing_keys"]):
        raise UsageError(
            f"{option}={name!r} has no weights for {', '.join(missing[:3])}, which would start at "
            f"random. Name a model that was trained as an {auto_class}."
        )
    return model.eval()


def context_length(model_config: Any) -> int | None:
    length = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def _load(auto_class: str, option: str, name: str, trust_remote_code: bool, **settings: Any) -> Any:
    loader = getattr(import_extra("transformers", "text", "lm"), auto_class)
    source = os.path.expanduser(name)
    if source.startswith(("/", "./", "../")) and not os.path.isdir(source):
        raise UsageError(f"{option}={name!r} is not a folder on this host. Check the path.")
    if os.path.isdir(source) and not Path(source, "config.json").is_file():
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
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise UsageError(
            f"{option}={name!r} cannot be loaded by {auto_class}: {reason}. Check the name and "
            "the network, or name a folder that every host has."
        ) from error
