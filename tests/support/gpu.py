"""A simulated GPU: the CPU computes, while torch is made to treat some tensors as CUDA's.

It refuses what a GPU would: mixing devices, NumPy views, and cuDNN's backward pass through a
recurrent layer in eval mode. It notes every transfer, and every wait for a value.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "equal"}
_MAY_MIX = {"copy_", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type", "__set__"}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.forget()

    def forget(self):
        # The bytes of each upload, of each download or other wait, and of each new allocation.
        self.uploads, self.waits, self.allocations = [], [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            if is_on_gpu(args[0]):
                facts = {"device": CUDA, "is_cuda": True, "is_cpu": False}
                return facts.get(function.__self__.__name__, function(*args))
            return function(*args)
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        tensors = _tensors((args, kwargs))
        inside = [tensor for tensor in tensors if is_on_gpu(tensor)]
        if name in ("to", "cpu", "as_tensor") and isinstance(args[0], torch.Tensor):
            return self._moved(name, args, kwargs)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            made = self._placed(function(*args, **kwargs | {"device": "cpu"}).clone())
            self.uploads += [made.nbytes] * (name in ("tensor", "as_tensor"))
            return made
        if not inside:
            return function(*args, **kwargs)
        self._check(name, args, tensors, inside)
        result = function(*args, **kwargs)
        return result if name == "copy_" else self._placed(result)

    def _check(self, name, args, tensors, inside):
        outside = [tensor for tensor in tensors if tensor.ndim and not is_on_gpu(tensor)]
        assert name not in ("numpy", "__array__"), "A tensor on the GPU has no NumPy view."
        assert not outside or name in _MAY_MIX, f"{name} mixes devices."
        if name in ("lstm", "gru", "rnn_tanh") and torch.is_grad_enabled():
            assert args[6] or not torch.backends.cudnn.enabled, "cuDNN needs training mode."
        masked = name == "__getitem__" and any(t.dtype == torch.bool for t in tensors[1:])
        if name in _READS or masked or (name == "copy_" and not is_on_gpu(args[0])):
            self.waits.append(inside[0].nbytes)
        elif name != "__set__":
            self.uploads += [tensor.nbytes for tensor in outside]

    def _moved(self, name, args, kwargs):
        source, copy = args[0], kwargs.pop("copy", False)
        device, dtype = torch.device("cpu"), None
        if name != "cpu" and (args[1:] or kwargs):
            device, dtype = torch._C._nn._parse_to(*args[1:], **kwargs)[:2]
        was_inside = is_on_gpu(source)
        stays = device is None or (name == "as_tensor" and not kwargs)
        is_inside = was_inside if stays else device.type == "cuda"
        result = source.to(dtype or source.dtype, copy=copy or is_inside != was_inside)
        if is_inside != was_inside:
            (self.uploads if is_inside else self.waits).append(source.nbytes)
        return self._placed(result) if is_inside else result

    def _placed(self, result):
        for tensor in _tensors(result):
            if not is_on_gpu(tensor):
                tensor.untyped_storage().is_on_gpu = True
                self.allocations.append(tensor.untyped_storage().nbytes())
        return result


@contextmanager
def simulated_gpu():
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "set_device": lambda device: None,
        "default_generators": (torch.default_generator,),
    }
    with mock.patch.multiple(torch.cuda, **stand_ins), SimulatedGpu() as gpu:
        yield gpu
