"""Accelerators where there are none: a label on each CPU tensor, and torch's rules for devices."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")


def _place(tensor):
    return vars(tensor).get("pretend_device", CPU)


def _tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _is_subclass(tensor):
    return type(tensor) not in (torch.Tensor, torch.nn.Parameter)


class PretendDevices(TorchFunctionMode):
    """Here `.to("cuda:1")` works, and mixing devices or reading one's memory is an error."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if torch._C._is_torch_function_enabled() and any(map(_is_subclass, _tensors(args, kwargs))):
            # Our packed mask takes the call over, and its own calls come back here.
            return NotImplemented
        kwargs, name = dict(kwargs or {}), func.__name__
        name = func.__self__.__name__ if name == "__get__" else name
        if name == "device" and func is not torch.device:
            return _place(args[0])
        if name == "is_cpu":
            return _place(args[0]) == CPU
        if name in ("numpy", "__array__", "__dlpack__") and _place(args[0]) != CPU:
            raise TypeError(f"{name} reads the memory of {_place(args[0])}")
        if name in ("to", "cpu", "type_as"):
            return self._move(name, *args, **kwargs)
        given = _tensors(args, kwargs)
        if (device := kwargs.pop("device", None)) is None:
            device = self._common_device(name, given)
        result = func(*args, **kwargs)
        for tensor in _tensors(result):
            if not any(tensor is each for each in given):
                tensor.pretend_device = torch.device(device)
        return result

    def _common_device(self, name, tensors):
        if name in ("__getitem__", "__setitem__"):
            # An index may also be on the CPU.
            tensors = [tensors[0], *(each for each in tensors if _place(each) != CPU)]
        elif name in ("copy_", "__deepcopy__") or name.startswith("new_"):
            tensors = tensors[:1]
        devices = {_place(each) for each in tensors if each.ndim or _place(each) != CPU}
        if len(devices) > 1:
            raise RuntimeError(f"{name} mixes {sorted(map(str, devices))}")
        return devices.pop() if devices else CPU

    def _move(self, name, tensor, *args, non_blocking=False, **kwargs):
        device, dtype = CPU if name == "cpu" else _place(tensor), tensor.dtype
        for each in (*args, *kwargs.values()):
            if isinstance(each, torch.Tensor):
                device, dtype = _place(each), each.dtype
            elif isinstance(each, torch.dtype):
                dtype = each
            elif isinstance(each, str | torch.device):
                device = torch.device(each)
        if non_blocking and device.type != "cuda":
            raise RuntimeError(f"{device} may read this tensor after it has been freed")
        moved = tensor.to(dtype, copy=device != _place(tensor))
        moved.pretend_device = device
        return moved


def spread(model, devices):
    """Puts the first layer on the first device and the rest on the last, as `device_map` does."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    def put(module, device, is_root=False):
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.pretend_device = torch.device(device)
        if len(devices) > 1:
            skipped = model._skip_keys_device_placement
            hook = AlignDevicesHook(torch.device(device), io_same_device=is_root, skip_keys=skipped)
            # The weights are where they belong already.
            hook.init_hook = lambda module: module
            add_hook_to_module(module, hook)

    put(model, devices[0], is_root=True)
    body = model.model
    norms = [child for name, child in body.named_children() if name.endswith("norm")]
    put(body.layers[0], devices[0])
    for module in (*body.layers[1:], *norms, model.lm_head):
        put(module, devices[-1])
    return model
