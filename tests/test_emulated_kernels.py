"""The stand-ins for Transformer Engine's kernels, beside independent implementations."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llama31_bench.compat.transformer_engine import casts, extension, gemm, norms
from llama31_bench.compat.transformer_engine.types import ENUMERATIONS, NotEmulated

TYPES = ENUMERATIONS["DType"]
FORMATS = {TYPES.kFloat8E4M3: torch.float8_e4m3fn, TYPES.kFloat8E5M2: torch.float8_e5m2}


class Float8CurrentScalingQuantizer(SimpleNamespace):
    use_existing_amax = with_amax_reduction = force_pow_2_scales = False
    rowwise_usage = columnwise_usage = True
    amax_epsilon = 0.0


def in_fp8(tensor, kind=TYPES.kFloat8E4M3):
    quantizer = Float8CurrentScalingQuantizer(dtype=kind, amax=torch.zeros(1), scale=torch.zeros(1))
    return casts.quantize(tensor, quantizer, SimpleNamespace(_data=None, _transpose=None, _scale_inv=torch.zeros(1)))


def product(a, transposed_a, b, transposed_b, **options):
    unused = {"bias": None, "bias_type": None, "gelu": False, "gelu_in": None, "grad": False, "quantizer": None}
    unused |= {"workspace": None, "workspace_size": 0, "use_split_accumulator": False}
    plain = {"D": None, "output_dtype": TYPES.kFloat32, "accumulate": False}
    return gemm.generic_gemm(a, transposed_a, b, transposed_b, **unused | plain | options)[0]


@given(st.integers(0, 2**31), st.integers(-20, 20), st.sampled_from(list(FORMATS)))
def test_a_cast_gives_torchaos_bytes_and_scale(seed, exponent, kind):
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

    tensor = (torch.randn(16, 32, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent).bfloat16()
    ours, theirs = in_fp8(tensor, kind), hp_tensor_to_float8_dynamic(tensor, FORMATS[kind], None)
    assert torch.equal(ours._data, theirs._data.view(torch.uint8)) and torch.equal(ours._transpose, ours._data.t())
    assert ours._scale_inv.item() == pytest.approx(1 / theirs._scale.item())


@pytest.mark.parametrize("largest", [0.0, torch.inf, torch.nan])
def test_a_tensor_without_a_usable_maximum_gets_a_scale_of_one(largest):
    assert in_fp8(torch.full((16, 16), largest))._scale_inv == 1


@pytest.mark.parametrize("fp8", [False, True])
def test_the_three_products_are_those_of_autograd(fp8):
    torch.manual_seed(0)
    operands = [torch.randn(size) for size in ((16, 32), (48, 32), (16, 48))]
    if fp8:
        operands = list(map(in_fp8, operands, (TYPES.kFloat8E4M3, TYPES.kFloat8E4M3, TYPES.kFloat8E5M2)))
    x, weight, grad = [casts.dequantize(each, TYPES.kFloat32) if fp8 else each.clone() for each in operands]
    output = torch.nn.functional.linear(x.requires_grad_(), weight.requires_grad_())
    expected = output, *torch.autograd.grad(output, (x, weight), grad)
    x, weight, grad = operands
    added = product(x, False, grad, True, D=torch.ones(48, 32), accumulate=True)
    torch.testing.assert_close(
        (product(weight, True, x, False), product(weight, False, grad, False), added - 1), expected
    )


def test_what_an_h100_cannot_multiply_is_refused():
    plain, fp8, wide = torch.ones(16, 16), in_fp8(torch.ones(16, 16)), in_fp8(torch.ones(16, 16), TYPES.kFloat8E5M2)
    stale, odd = SimpleNamespace(**vars(fp8) | {"_transpose_invalid": True}), in_fp8(torch.ones(16, 24))
    for phrase, arguments in {
        "cannot multiply": (wide, True, wide, False),
        "cannot multiply torch": (plain, True, fp8, False),
        "not contiguous": (plain.t(), True, plain, False),
        "lacks its layout": (stale, False, fp8, False),
        "not aligned": (odd, True, odd, False),
    }.items():
        with pytest.raises(RuntimeError, match=phrase):
            product(*arguments)


def test_what_is_not_emulated_raises():
    ones = torch.ones(16, 16)
    for name, call in {
        "swiglu": lambda: extension._Native("extension").swiglu(ones),
        "with bias": lambda: product(ones, True, ones, False, bias=ones[0]),
        "with SimpleNamespace": lambda: casts.quantize(ones, SimpleNamespace()),
        "zero_centered_gamma": lambda: norms.rmsnorm_fwd(ones, ones[0], 1e-5, None, None, TYPES.kFloat32, 0, True),
    }.items():
        with pytest.raises(NotEmulated, match=name):
            call()
