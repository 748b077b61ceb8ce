"""Choose a rank's device, and keep the traffic with it low."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_mpi.errors import UsageError
from ppo_mpi.nets.gpu_driver import gpu_drivers, why_no_gpu


def pick_device(name: str, host_rank: int) -> torch.device:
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


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Float32 tensors as arrays. Every copy from a GPU waits for it, so they come in one."""
    if tensors[0].is_cpu:
        return [tensor.numpy() for tensor in tensors]
    joined = torch.cat([tensor.reshape(-1) for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]


def keep_recurrent_layers_from_cudnn(module: nn.Module) -> None:
    """cuDNN refuses their backward pass in eval mode, which is the only mode that we use.

    It would also move their weights out of the flat vector, after which they would not train.
    """
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.register_forward_pre_hook(_switch_cudnn_off)
            layer.register_forward_hook(_restore_cudnn, always_call=True)
            vars(layer)["flatten_parameters"] = _leave_in_place


def _switch_cudnn_off(layer: nn.Module, inputs: Any) -> None:
    vars(layer)["_had_cudnn"], torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False


def _restore_cudnn(layer: nn.Module, inputs: Any, output: Any) -> None:
    torch.backends.cudnn.enabled = vars(layer).pop("_had_cudnn", torch.backends.cudnn.enabled)


def _leave_in_place() -> None:
    pass
