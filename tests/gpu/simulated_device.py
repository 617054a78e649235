"""A torch device that is not the CPU, on torch's back end for devices written in Python.

Its tensors wrap CPU tensors. As on a GPU, they have no NumPy view, and an operation refuses to mix
them with CPU tensors. Importing this makes it the process's accelerator, for good.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)
from transformers.integrations import hub_kernels

aten = torch.ops.aten


class Backend(_DummyBackendModule):
    def mem_get_info(self, index):
        return 1 << 36, 1 << 36

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


_setup_privateuseone_for_python_backend("simulated", Backend())
SIMULATED = torch.device("simulated", 0)
# accelerate and transformers would ask for an allocator and for kernels, and it has neither.
torch.accelerator.empty_cache = lambda: None
hub_kernels.get_device_type = lambda device: "cpu"
# These take CPU tensors beside a GPU's too.
MIXING = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, requires_grad=None):
        if requires_grad is not None:  # accelerate calls a parameter's class to make another
            return torch.nn.Parameter(values, requires_grad)
        layout = values.shape, values.stride(), values.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(
            cls, *layout, dtype=values.dtype, device=SIMULATED
        )
        self.on_host = values
        return self

    def __repr__(self):
        return f"Simulated({self.on_host})"

    def tolist(self):
        return self.on_host.tolist()

    # With these two, `Module.to` swaps a parameter in place, which keeps weights tied.
    def __tensor_flatten__(self):
        return ["on_host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *unused):
        return Simulated(inner["on_host"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        for each in tree_leaves((arguments, keywords)) if operator not in MIXING else ():
            if isinstance(each, torch.Tensor) and each.is_cpu and each.ndim:
                raise RuntimeError(f"{operator} got tensors on two devices")
        inner, named = tree_map_only(cls, lambda each: each.on_host, (arguments, keywords))
        stays = (named.get("device") or SIMULATED).type == SIMULATED.type
        result = operator(*inner, **named | ({"device": "cpu"} if "device" in named else {}))
        if operator is aten.copy_.default:
            return arguments[0]
        if not stays:
            return result
        result = tree_map_only(torch.Tensor, cls, result)
        return return_and_correct_aliasing(operator, arguments, keywords, result)


def factory(operator):
    def make(*arguments, **keywords):
        return Simulated(operator(*arguments, **keywords | {"device": "cpu"}))

    return make


def copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=)` copies by this way, without asking the tensor's class."""
    getattr(target, "on_host", target).copy_(getattr(source, "on_host", source))
    return target


library = torch.library.Library("aten", "IMPL", "PrivateUse1")
library.impl(aten._copy_from.default, copy_from)
for each in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.default),
):
    library.impl(each, factory(each))
