"""A device that computes on the CPU but, like a GPU, refuses to mix its tensors with the CPU's or with NumPy.

Importing this registers it with torch for good, so it belongs in a process of its own. Runs then take it for "auto".
"""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import solorl.run

_setup_privateuseone_for_python_backend(rename="mock")
DEVICE, aten = torch.device("mock", 0), torch.ops.aten
COPIES = {aten.copy_.default, aten._to_copy.default}
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
FACTORIES = "empty.memory_format empty_strided zeros ones full arange arange.start arange.start_step eye linspace"
FACTORIES += " rand randn randint randint.low randperm scalar_tensor"
READS = []  # the shape of each tensor that has been read back


class MockTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        with torch.inference_mode(held.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return on_the_cpu(operation, *args, **kwargs or {})

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return MockTensor(parts["held"])

    def __deepcopy__(self, memo):
        copy = MockTensor(self.held.detach().clone()).requires_grad_(self.requires_grad)
        copy._is_param = isinstance(self, torch.nn.Parameter)
        return copy

    def __reduce_ex__(self, protocol):
        return self.held.detach().clone().__reduce_ex__(protocol)

    def tolist(self):
        READS.append(self.shape)
        return self.held.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("NumPy cannot read a tensor on the mock device.")
        READS.append(self.shape)
        return self.held.detach().clone().numpy()


def held(tensor):
    return tensor.held if isinstance(tensor, MockTensor) else tensor


def on_the_cpu(operation, *args, **kwargs):
    # A GPU takes indices and single numbers from the CPU.
    operands = () if operation in COPIES else (args[0], args[2:]) if operation in INDEXING else (args, kwargs)
    if any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in tree_leaves(operands)):
        raise RuntimeError(f"{operation} was given tensors on two devices.")
    stays = (kwargs.get("device") or DEVICE).type != "cpu"
    kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
    given = {id(held(x)): x for x in tree_leaves((args, kwargs)) if operation._schema.is_mutable}
    result = operation(*tree_map_only(MockTensor, held, args), **tree_map_only(MockTensor, held, kwargs))
    return tree_map_only(torch.Tensor, lambda x: given.get(id(x), MockTensor(x) if stays else x), result)


def copy_between(source, target, non_blocking=False):
    held(target).copy_(held(source))
    return target


kernels = torch.library.Library("aten", "IMPL")
kernels.impl("_copy_from", copy_between, "PrivateUse1")
for name in FACTORIES.split():
    base, _, overload = name.partition(".")
    kernels.impl(name, partial(on_the_cpu, getattr(getattr(aten, base), overload or "default")), "PrivateUse1")
solorl.run.pick_device = lambda name, *_: DEVICE if name == "auto" else torch.device(name)
