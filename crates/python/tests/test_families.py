"""Padding, casts, transforms and the grouped GEMM against plain PyTorch."""

from functools import partial

import pytest
import torch
from torch import Tensor

import fusewire
from common import ERRORS, assert_near, assert_same_step, normal, offsets_of, plain_linear


def test_padding_and_its_way_back(device: str) -> None:
    x, offsets = normal(device, 12, 5), offsets_of(device, 3, 0, 7)
    padded, padded_offsets = fusewire.pad_groups(x, offsets.long(), 4)
    wanted = x.new_zeros(20, 5)
    wanted[:3], wanted[4:11] = x[:3], x[3:10]
    assert torch.equal(padded, wanted) and padded_offsets.tolist() == [0, 4, 4, 12]

    def round_trip(x: Tensor) -> Tensor:
        return fusewire.unpad_groups(fusewire.pad_groups(x, offsets, 4)[0], offsets, 4, 12)

    is_grouped = torch.arange(12, device=device)[:, None] < 10
    assert_same_step(round_trip, lambda x: x * is_grouped, [x], error=0)


def test_transpose(device: str) -> None:
    assert_same_step(fusewire.transpose, lambda x: x.T, [normal(device, 131, 70)], error=0)


@pytest.mark.parametrize("scaling", ["per_tensor", "1x128", "128x128", "mxfp8", "nvfp4_swizzled"])
def test_casts_come_back_in_both_directions_and_match_the_reference(device: str, scaling: str) -> None:
    x, error = normal(device, 150, 136), 0.12 if "nvfp4" in scaling else 0.04
    codes = fusewire.quantize(x, scaling, columnwise=True)
    assert_near(fusewire.dequantize(codes), x, error)
    assert_near(fusewire.dequantize(codes._replace(rowwise=[])), x, error)
    on_cpu = fusewire.quantize(x.cpu(), scaling, columnwise=True)
    for got, wanted in zip(codes.rowwise + codes.columnwise, on_cpu.rowwise + on_cpu.columnwise, strict=True):
        assert torch.equal(got.view(torch.uint8).cpu(), wanted.view(torch.uint8))


def test_a_per_tensor_cast_is_pytorchs(device: str) -> None:
    x = normal(device, 9, 40)
    codes, scale_inv = fusewire.quantize(x, "per_tensor", dtype=torch.float8_e5m2).rowwise
    scale = x.new_tensor(57344.0, dtype=torch.float32) / x.abs().max().float()
    assert torch.equal(codes.float(), (x.float() * scale).to(torch.float8_e5m2).float())
    assert_near(scale_inv[0, 0], 1 / scale, 1e-6)


def test_groups_and_stacks_are_cast_one_by_one(device: str) -> None:
    def round_trip(x: Tensor, **options: Tensor) -> Tensor:
        return fusewire.dequantize(fusewire.quantize(x, "128x128", **options))

    x = normal(device, 60, 48)
    wanted = torch.cat([round_trip(x[:25]), round_trip(x[25:50]), x.new_zeros(10, 48)])
    assert torch.equal(round_trip(x, offsets=offsets_of(device, 25, 0, 25)), wanted)
    assert torch.equal(round_trip(x[:50].view(2, 25, 48)), wanted[:50].view(2, 25, 48))


def test_stochastic_rounding_follows_its_seed(device: str) -> None:
    x, seed = normal(device, 32, 64), torch.tensor([1, 2], device=device)
    first, again, other = (fusewire.quantize(x, "nvfp4", seed=each).rowwise[0] for each in (seed, seed, seed + 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


def sylvester(size: int, like: Tensor) -> Tensor:
    return like.new_tensor([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)])


def test_fwht(device: str) -> None:
    x, signs = normal(device, 3, 5, 64), torch.randn(64, device=device).sign()
    ours = partial(fusewire.fwht, size=32, scale=0.5, signs=signs)
    assert_same_step(ours, lambda x: 0.5 * ((x * signs).view(3, 5, 2, 32) @ sylvester(32, x)).view(x.shape), [x])


def test_the_inverse_fwht_of_an_odd_size_undoes_it_and_its_gradient(device: str) -> None:
    assert_same_step(lambda x: fusewire.fwht(fusewire.fwht(x), inverse=True), lambda x: x * 1, [normal(device, 7, 24)])


@pytest.mark.parametrize("columnwise", [False, True])
def test_rht(device: str, columnwise: bool) -> None:
    def plain(x: Tensor) -> Tensor:
        lines = torch.nn.functional.pad(x.T if columnwise else x, (0, 12 if columnwise else 8))
        signs = x.new_tensor([-1 if 0x1234 >> bit & 1 else 1 for bit in range(16)])
        return (0.25 * (lines.unflatten(1, (-1, 16)) * signs) @ sylvester(16, x)).flatten(1)

    x, options = normal(device, 20, 40), {"columnwise": columnwise, "signs": 0x1234}
    assert_same_step(partial(fusewire.rht, **options), plain, [x])
    length = 20 if columnwise else 40
    assert_same_step(
        lambda x: fusewire.inverse_rht(fusewire.rht(x, **options), length, **options), lambda x: x * 1, [x]
    )


@pytest.mark.parametrize("precision", [None, "fp8", "nvfp4"])
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_linear(device: str, precision: str | None, transposed: bool) -> None:
    def ours(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor) -> Tensor:
        weight = weight.mT.contiguous() if transposed else weight
        return fusewire.grouped_linear(x, weight, offsets, bias, transposed=transposed, precision=precision)

    x, weight, bias = normal(device, 70, 128), normal(device, 3, 64, 128, std=0.1), normal(device, 3, 64)
    assert_same_step(ours, plain_linear, [x, weight, offsets_of(device, 41, 0, 22), bias], ERRORS[precision])


def test_grouped_linear_takes_views_and_an_expanded_gradient(device: str) -> None:
    def summed(linear: object, x: Tensor, weight: Tensor) -> Tensor:
        return linear(x[::2, 8:72], weight[:, ::2], offsets_of(device, 9, 11).long()).sum()

    inputs = [normal(device, 40, 80), normal(device, 2, 48, 64)]
    assert_same_step(partial(summed, fusewire.grouped_linear), partial(summed, plain_linear), inputs, error=0.03)


@pytest.mark.parametrize("rows, sizes", [(0, [0, 0]), (5, [])])
def test_grouped_linear_with_no_rows_or_no_groups(device: str, rows: int, sizes: list[int]) -> None:
    x, weight = normal(device, rows, 64), normal(device, len(sizes), 32, 64)
    y = fusewire.grouped_linear(x, weight, offsets_of(device, *sizes))
    results = y, *torch.autograd.grad(y.sum(), [x, weight])
    assert y.shape == (rows, 32) and not any(result.any() for result in results)
