"""Each CPU kernel against float64 autograd, on the very inputs that it had."""

import platform

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import binding, ir

from fastgcil.engine.fused.cpu.buffers import CpuBuffers
from fastgcil.engine.fused.cpu.passes import CpuPass
from fastgcil.engine.fused.weights import Shape, StackedWeights
from fastgcil.kernels.resnet.geometry import BLOCK, IMAGE
from fastgcil.kernels.resnet_cpu.batch_norm import SCALE, SHIFT
from fastgcil.kernels.resnet_cpu.winograd import ALGORITHMS
from fastgcil.kernels.simd.program import Program, thread_workspace
from fastgcil.kernels.simd.target import Target, host
from tests.fused import error, shortcut
from tests.helpers import ROOT, python

needs_bf16 = pytest.mark.skipif(not host().bf16, reason="needs AVX512-BF16")
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=needs_bf16)]
# One Winograd layer in bf16 is off by about 1%. Float32 sums of many terms lose a few digits.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 0.025}


@given(st.sampled_from(list(ALGORITHMS)), st.integers(0, 2**32))
def test_each_algorithm_is_its_convolution_and_gives_its_filter_gradient(direction, seed):
    algorithm, (stride, backward) = ALGORITHMS[direction], direction
    generator = torch.Generator().manual_seed(seed)
    source, taps, weights = (
        torch.randn(size, generator=generator, dtype=torch.float64)
        for size in (16, 3, algorithm.outputs)
    )
    convolve = F.conv_transpose1d if backward else F.conv1d
    whole = convolve(source[None], taps.requires_grad_()[None, None], None, stride, 1)[0]
    exact = whole[algorithm.outputs :][: algorithm.outputs]  # The second tile.
    [exact_gradient] = torch.autograd.grad(exact, taps, weights)

    window = source[algorithm.step - algorithm.padding :][: algorithm.window].tolist()
    points = np.array(algorithm.transform_input(*window))
    found = algorithm.transform_output(*points * algorithm.transform_filter(*taps.tolist()))
    gradient = algorithm.transform_filter_gradient(
        *points * algorithm.transform_tile(*weights.tolist())
    )
    assert found == pytest.approx(exact.tolist())
    assert gradient == pytest.approx(exact_gradient.tolist())


class Rig:
    """A network with random weights, whose buffers keep every layer's gradient."""

    def __init__(self, dtype, depth, height, width, count, rectify=True, capacity=None):
        torch.manual_seed(0)
        self.shape = shape = Shape(depth, height, width, 1, gradient_buffers=depth)
        self.dtype, self.count, self.rectify = dtype, count, rectify
        self.weights = torch.randn(shape.starts[-1]) / 10
        self.gradient = torch.full_like(self.weights, torch.nan)
        for number in range(len(shape.layers)):
            self.norm(self.weights, number)[0].add_(1)
        self.stacked = StackedWeights(shape, self.weights[None])
        self.buffers = CpuBuffers(shape, capacity or count, dtype, training=True)
        for memory in (
            self.buffers.values.memory,
            self.buffers.scratch.memory,
            self.buffers.bn_sums,
        ):
            memory.fill_(torch.nan)
        self.images = self.buffers["images"][:count].normal_().permute(0, 3, 1, 2)
        self.grad_features = self.buffers["grad_features"][:count].normal_()

    def launches(self):
        one = CpuPass(self.stacked, self.buffers, self.count, self.rectify)
        return [*one.forward(), *one.backward(self.gradient)]

    def run(self):
        for launch in self.launches():
            program = Program([launch])
            thread_workspace(program.workspace_bytes).fill_(255)  # These bytes are NaN in any type.
            program()
        return self

    def norm(self, flat, number):
        return self.shape.norm_parameters(flat, number).view(2, -1)

    def filters(self, flat, number):
        return self.shape.filters(flat, number).permute(0, 3, 1, 2)

    def stored(self, kind, number):
        return self.buffers.activation(kind, number)[: self.count].permute(0, 3, 1, 2).double()

    def coefficients(self, number):
        width = self.shape.layers[number].outputs
        return self.buffers["bn_coefficients"][number, [SCALE, SHIFT], :width].double()

    def before_relu(self, number):
        """A layer's normalised output, with its block's shortcut if it ends a block."""
        scale, shift = self.coefficients(number)[..., None, None]
        x = self.stored("conv_out", number) * scale + shift
        if number and number % 2 == 0:
            x += shortcut(self.stored("block_input", number - 1), x.shape[1])
        return x

    def layer_input(self, number):
        return self.images.double() if number == 0 else self.before_relu(number - 1).relu()

    def errors(self):
        """For each quantity, its error as a share of its length."""
        found, last = {}, len(self.shape.layers) - 1
        for number, layer in enumerate(self.shape.layers):
            found |= {(number, name): error(*pair) for name, pair in self.compare(number, layer)}
        x = self.before_relu(last).requires_grad_()
        features = (x.relu() if self.rectify else x).mean((2, 3))
        features.backward(self.grad_features.double())
        found[last, "features"] = error(self.buffers["features"][: self.count], features.detach())
        found[last, "gradient"] = error(self.stored("gradient", last), x.grad)
        return found

    def compare(self, number, layer):
        x = self.layer_input(number).requires_grad_()
        filters = self.filters(self.weights, number).double().requires_grad_()
        conv_out = F.conv2d(x, filters, None, layer.stride, 1)
        yield "conv_out", (self.stored("conv_out", number), conv_out.detach())
        if layer.input_kind == BLOCK:
            yield "block_input", (self.stored("block_input", number), x.detach())

        y, norm = self.stored("conv_out", number).requires_grad_(), self.norm(self.weights, number)
        norm, running = norm.double().requires_grad_(), torch.zeros_like(norm).double()
        normalised = F.batch_norm(y, *running, *norm, training=True)
        scale, shift = self.coefficients(number)[..., None, None]
        yield "normalised", (y.detach() * scale + shift, normalised.detach())
        for row, name in enumerate(("running mean", "running variance")):
            yield name, (self.stacked.bn_stats[0, number, row, : layer.outputs], running[row])

        normalised.backward(self.stored("gradient", number))
        conv_out.backward(y.grad)
        yield "BatchNorm's gradient", (self.norm(self.gradient, number), norm.grad)
        yield "filters' gradient", (self.filters(self.gradient, number), filters.grad)
        if layer.input_kind == BLOCK:
            grad_block = self.stored("gradient", number + 1)
            shortcut(x, layer.outputs).backward(grad_block)
        if layer.input_kind != IMAGE:
            yield "input's gradient", (self.stored("gradient", number - 1), x.grad * (x > 0))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("depth", "height", "width", "count", "rectify"),
    [
        (20, 32, 32, 1, True),
        (20, 32, 32, 37, False),
        (14, 20, 28, 7, True),  # Tiles reach past the edges, and their number is odd.
        (8, 8, 8, 19, False),
    ],
)
def test_every_layer_matches_float64(dtype, depth, height, width, count, rectify):
    errors = Rig(dtype, depth, height, width, count, rectify, capacity=count + 2).run().errors()
    assert {name: x for name, x in errors.items() if not x < TOLERANCE[dtype]} == {}


def test_channel_means_far_from_zero_keep_their_variance():
    """Sums of squares around zero would lose it: float32 has 7 digits, and the ratio needs 6."""
    rig, centre_tap = Rig(torch.float32, 8, 8, 8, 19), torch.zeros(3, 3)
    centre_tap[1, 1] = 1  # With this tap alone, padding adds no variance.
    for number in range(len(rig.shape.layers)):
        rig.filters(rig.weights, number).mul_(centre_tap)
        rig.norm(rig.weights, number)[1].add_(1000 * (number % 2))
    rig.images.add_(1000)
    errors = rig.run().errors()
    ratios = [rig.stored("conv_out", n).transpose(0, 1).flatten(1) for n in (0, 2, 4, 6)]
    assert all((x.mean(1).abs() / x.std(1)).max() > 1000 for x in ratios)
    # The means take three of the digits of every activation, here as in PyTorch.
    assert {name: x for name, x in errors.items() if not x < 0.005} == {}


@pytest.mark.skipif(host().lanes <= 8, reason="the other tests use no wider vectors here")
def test_the_same_with_avx2(monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_NAME", "haswell")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx2,+fma,+f16c")
    printed = python("-m", "pytest", __file__, "-q", "-k", "float64 or far_from_zero", cwd=ROOT)
    assert "5 passed, 4 skipped" in printed


def modules(rig, target):
    """Yield the name and the verified LLVM module of each distinct kernel, for any target."""
    word = ir.IntType(64)
    for specialization, name in {x.specialization: x.name for x in rig.launches()}.items():
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(word, [word] * 3), "kernel")
        builder = ir.IRBuilder(function.append_basic_block())
        builder.ret(specialization.emit(builder, target, *function.args))
        parsed = binding.parse_assembly(str(module))
        parsed.verify()
        yield name, parsed


def test_for_skylake_each_convolution_prefetches_in_the_blocks_that_multiply():
    rig = Rig(torch.float32, 8, 9, 35, 1)
    winograd = {x.name for x in rig.launches() if "prev_conv_out" in x.arguments} - {"pooling"}
    spread = {
        name
        for name, module in modules(rig, Target(16, 32))
        for block in map(str, module.get_function("kernel").blocks)
        if "llvm.prefetch" in block and "llvm.fmuladd" in block
    }
    assert spread == winograd != set()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other tests compile natively")
def test_the_kernels_compile_for_aarch64_to_neon_instructions():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple = "aarch64-unknown-linux-gnu"
    machine = binding.Target.from_triple(triple).create_target_machine(features="+neon", opt=2)
    for name, parsed in modules(Rig(torch.float32, 20, 32, 32, 1), Target.of(triple, "+neon")):
        code = machine.emit_assembly(parsed)
        assert ".4s" in code, name
        assert "fmla" in code or not name.endswith(("forward", "backward")), name
