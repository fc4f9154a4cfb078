"""Ways to read the fused engine's buffers, and the yardstick for its errors."""

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fastgcil.kernels.resnet import norms
from fastgcil.kernels.resnet.geometry import BLOCK


def poison(passes):
    for arena in (passes.values, passes.scratch):
        arena.memory.fill_(torch.nan)
    passes.gradients.fill_(torch.nan)


def unsettle(network, seed):
    """BatchNorms that are not the identity, so that a forgotten term shows."""
    generator = torch.Generator().manual_seed(seed)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.running_var):
                tensor.data.uniform_(0.5, 1.5, generator=generator)
            for tensor in (module.bias, module.running_mean):
                tensor.data.normal_(0, 0.3, generator=generator)
    return network


def activation(passes, name, each, count, layer, output=True):
    """A buffer of one side of a layer, as [images, channels, H, W] on the host."""
    height = layer.height // layer.stride if output else layer.height
    channels = layer.outputs if output else layer.inputs
    rows = passes.values[name][each, :height].view(height, passes.capacity, -1, channels)
    return rows[:, :count].permute(1, 3, 0, 2).cpu().clone()


def field(passes, each, number, name):
    start, width = getattr(norms, name).value, passes.shape.layers[number].outputs
    return passes.scratch["records"][each, number, start : start + width].cpu()


def shortcut(x, channels):
    extra = (channels - x.shape[1]) // 2
    return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, extra, extra)) if extra else x


def relu_masks(passes, each, count):
    """Which values each of a pass's ReLUs let through."""
    layers, masks = passes.shape.layers, []
    for number, layer in enumerate(layers):
        if number + 1 < len(layers) and layers[number + 1].entry == BLOCK:
            x = activation(passes, f"kept {number + 1}", each, count, layer)
        else:
            x = activation(passes, f"raw {number}", each, count, layer)
            scale, shift = (
                field(passes, each, number, n)[:, None, None] for n in ("SCALE", "SHIFT")
            )
            x = (x.double() * scale + shift).to(
                torch.float32 if number + 1 == len(layers) else torch.float16
            )
        if number + 1 == len(layers):
            before = activation(passes, f"kept {number - 1}", each, count, layers[-2], False)
            x = x + shortcut(before, layer.outputs)
        masks.append(x > 0)
    return masks


class ReLUs(TorchFunctionMode):
    """Records what each ReLU lets through, or makes it follow such a record.

    A value that rounds to the other side of zero changes a small batch's gradient by a tenth, in
    any fp16 code. Against float64 with the same masks, errors are a hundred times smaller, so a
    fault has no room to hide.
    """

    def __init__(self, masks=None):
        super().__init__()
        self.masks, self._given = [], masks

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is not F.relu:
            return function(*arguments, **keywords or {})
        x = arguments[0]
        self.masks.append(self._given[len(self.masks)] if self._given else x > 0)
        return x * self.masks[-1]


def error(found, exact):
    return ((found.cpu().double() - exact).norm() / exact.norm().clamp(min=1e-30)).item()


def assert_as_good(name, ours, stock, values):
    """At most twice stock fp16's error. With few values that may be tiny by luck.

    Of two equally good single values, one has twice the other's error more often than not.
    """
    floor = 2**-12 if values > 64 else 2**-11 if values > 1 else 2**-9
    assert ours <= 2 * max(stock, floor), f"{name}: {ours:.2e}, and stock fp16 {stock:.2e}"
