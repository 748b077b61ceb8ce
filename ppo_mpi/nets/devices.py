"""A rank's device, numbers that stay on it, and why torch finds no GPU. Torch loads on use."""

import subprocess
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ppo_mpi.base.trees import tree_items, tree_map
from ppo_mpi.errors import UsageError

if TYPE_CHECKING:
    import torch

# The oldest driver that runs each major version of CUDA.
_LEAST_DRIVER = {"11": 450, "12": 525, "13": 580}


def pick_device(name: str, host_rank: int) -> "torch.device":
    import torch

    if name == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        has_gpu = torch.cuda.is_available()
    if not has_gpu:
        cause, remedy = why_no_gpu(torch.version.cuda, gpu_drivers())
        said = "".join(f" ({str(c.message).partition('. ')[0]})" for c in complaints[:1])
        raise UsageError(
            f"device=cuda, but torch {torch.__version__} {cause}{said}. {remedy} "
            "Or use --device cpu."
        )
    device = torch.device("cuda", host_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def set_tail(vector: Any, numbers: Sequence[Any]) -> None:
    """Of an array or a tensor. Assigning to a GPU's tensor would wait for it."""
    if isinstance(vector, np.ndarray):
        vector[-len(numbers) :] = numbers
        return
    for place, number in zip(vector[-len(numbers) :], numbers, strict=True):
        place.fill_(number)


def as_floats(tree: Any) -> Any:
    """With a float for each tensor of one number. They leave their GPU in one copy."""
    import torch

    tensors = [leaf for _, leaf in tree_items(tree) if torch.is_tensor(leaf)]
    floats = iter(torch.stack(tensors).tolist() if tensors else ())
    return tree_map(lambda leaf: next(floats) if torch.is_tensor(leaf) else leaf, tree)


def gpu_drivers() -> tuple[str, ...]:
    """The driver's version, once for each GPU that it lists."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
        return tuple(listing.stdout.split())
    return ()


def why_no_gpu(cuda: str | None, drivers: tuple[str, ...]) -> tuple[str, str]:
    """Why a torch that was built for this CUDA version finds no GPU, and the remedy."""
    major = drivers[0].partition(".")[0] if drivers else ""
    driver = int(major) if major.isdecimal() else None
    build = "cu126" if driver and driver < _LEAST_DRIVER["13"] else "cu130"
    remedy = f"Install a CUDA build that suits the driver: TORCH={build} scripts/setup."
    if driver and driver < _LEAST_DRIVER["12"]:
        remedy = f"Have the driver updated, to {_LEAST_DRIVER['12']} at least."
    if not cuda:
        return "is a build without CUDA", remedy
    needed = _LEAST_DRIVER.get(cuda.partition(".")[0], 0)
    if driver and driver < needed:
        cause = f"is built for CUDA {cuda}, and NVIDIA driver {drivers[0]} is too old for that"
        return f"{cause}: it needs {needed} or later", remedy
    return "finds no GPU", "Check CUDA_VISIBLE_DEVICES, and that the job was given a GPU."
