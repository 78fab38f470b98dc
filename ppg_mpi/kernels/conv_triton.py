"""The IMPALA encoder's convolutions and max pools for CUDA, which need Triton.

With 16 or 32 channels, a convolution's time goes into moving feature maps and not into arithmetic. These
kernels therefore apply the bias, the ReLU and the residual sum as they convolve, where torch makes a pass
over the map for each. Every map is a contiguous (N, height, width, channels) tensor, and every filter is
3 x 3 with a padding of 1. Nothing is added atomically, so the same input always gives the same result.
"""
# mypy: allow-untyped-defs
# Triton interprets a kernel's type annotations, so only the compile-time constants are annotated.

import torch
import triton
import triton.language as tl
from torch import Tensor

# A convolution is a matrix product with a row for each pixel, and a column for each entry of its 3 x 3 patch.
# These are the tile sizes of that product, and of the one that gives the weights' gradient.
CONV = {"PIXELS": 128, "ENTRIES": 16, "num_warps": 4, "num_stages": 3}
WEIGHT_GRADIENT = {"PIXELS": 64, "ENTRIES": 64, "num_warps": 4, "num_stages": 3}
# The weights' gradient is summed in at most MOST_PARTS parts. None of these sizes is tuned on a GPU.
MOST_PARTS = 512
POOL_TILE = 1024  # POOL_TILE is the number of values that one program of a pooling kernel writes.


def convolve(
    maps: Tensor,
    weight: Tensor,
    bias: Tensor,
    precision: str,
    *,
    stride: int = 1,
    relu: bool = False,
    add: Tensor | None = None,
) -> Tensor:
    """Return `add` plus the convolution of `maps`, or with `relu` of their positive part.

    uint8 maps are divided by 255. `precision` is "float32", "tf32" or "bf16".
    """
    count, height, width, _ = maps.shape
    shape = count, triton.cdiv(height, stride), triton.cdiv(width, stride), len(weight)
    result = maps.new_empty(shape, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    _launch_convolution(maps, weight, bias, None, add, result, precision, stride, relu, backward=False)
    return result


def input_gradient(
    gradient: Tensor, weight: Tensor, precision: str, *, gate: Tensor | None = None, add: Tensor | None = None
) -> Tensor:
    """Return `add` plus the gradient of a convolution's input. `gate` is that input, if it passed a ReLU."""
    result = gradient.new_empty(*gradient.shape[:3], weight.shape[1])
    _launch_convolution(gradient, weight, None, gate, add, result, precision, 1, relu=False, backward=True)
    return result


def _launch_convolution(maps, weight, bias, gate, add, result, precision, stride, relu, backward):
    pixels = result.shape[:3].numel()
    outputs = result.shape[3]
    _convolve[(triton.cdiv(pixels, CONV["PIXELS"]),)](
        *(maps, weight.contiguous(memory_format=torch.channels_last), bias, gate, add, result, pixels),
        *(*maps.shape[1:], outputs, _padded(outputs), stride, relu, backward, _products(precision)),
        **CONV,
    )


def weight_gradients(
    maps: Tensor, gradient: Tensor, precision: str, *, stride: int = 1, relu: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the float32 gradients of the weight and the bias of `convolve`, from that of its result."""
    inputs = maps.shape[3]
    outputs = gradient.shape[3]
    pixels = gradient.shape[:3].numel()
    columns = 9 * inputs + 1
    tiles = WEIGHT_GRADIENT | {"ENTRIES": min(WEIGHT_GRADIENT["ENTRIES"], _padded(columns))}
    parts = min(MOST_PARTS, triton.cdiv(pixels, 4 * tiles["PIXELS"]))
    sums = gradient.new_empty(parts, outputs * columns, dtype=torch.float32)
    _weight_gradient[(triton.cdiv(columns, tiles["ENTRIES"]), parts)](
        *(maps, gradient, sums, pixels),
        *(*maps.shape[1:], outputs, _padded(outputs), stride, relu, _products(precision)),
        **tiles,
    )
    of_weight, of_bias = sums.sum(0).split([outputs * 9 * inputs, outputs])
    return of_weight.view(outputs, 3, 3, inputs).permute(0, 3, 1, 2), of_bias


def pool(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the 3 x 3 max pool with a stride of 2, and each maximum's place in its window, from 0 to 8."""
    count, height, width, channels = maps.shape
    result = maps.new_empty(count, triton.cdiv(height, 2), triton.cdiv(width, 2), channels)
    places = torch.empty_like(result, dtype=torch.int8)
    grid = (triton.cdiv(result.numel(), POOL_TILE),)
    _pool[grid](maps, result, places, result.shape[:3].numel(), height, width, channels, POOL_TILE)
    return result, places


def pool_gradient(gradient: Tensor, places: Tensor, shape: torch.Size) -> Tensor:
    """Return the gradient of the input of `pool`, which had this shape."""
    result = gradient.new_empty(shape)
    grid = (triton.cdiv(result.numel(), POOL_TILE),)
    _pool_gradient[grid](gradient, places, result, shape[:3].numel(), *shape[1:], POOL_TILE)
    return result


def _padded(size: int) -> int:
    """Round up to a size that Triton's matrix product takes."""
    return max(16, triton.next_power_of_2(size))


def _products(precision: str) -> str:
    """Return how float32 is multiplied. Three TF32 products are about as accurate as one in float32."""
    return "tf32x3" if precision == "float32" else "tf32"


@triton.jit
def _patches(
    maps,
    pixel,
    entry,
    pixels,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
):
    """Load these entries of the patches of these output pixels, with zeros outside the map."""
    ROWS: tl.constexpr = (HEIGHT + STRIDE - 1) // STRIDE
    COLUMNS: tl.constexpr = (WIDTH + STRIDE - 1) // STRIDE
    row = pixel // COLUMNS % ROWS * STRIDE
    column = pixel % COLUMNS * STRIDE
    centre = (pixel // (ROWS * COLUMNS) * HEIGHT + row) * WIDTH + column
    down = entry // (3 * INPUTS) - 1
    right = entry // INPUTS % 3 - 1
    y = row[:, None] + down[None, :]
    x = column[:, None] + right[None, :]
    live = (pixel < pixels)[:, None] & (down < 2)[None, :] & (y >= 0) & (y < HEIGHT) & (x >= 0) & (x < WIDTH)
    offset = (down * WIDTH + right) * INPUTS + entry % INPUTS
    return tl.load(maps + centre[:, None] * INPUTS + offset[None, :], live, other=0)


@triton.jit
def _relu(values):
    # tl.where keeps a NaN, which tl.maximum would hide.
    return tl.where(values < 0, tl.zeros_like(values), values)


@triton.jit(do_not_specialize=["pixels"])
def _convolve(
    maps,
    weights,
    biases,
    gates,
    added,
    results,
    pixels,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED: tl.constexpr,
    STRIDE: tl.constexpr,
    RELU: tl.constexpr,
    BACKWARD: tl.constexpr,
    PRODUCTS: tl.constexpr,
    PIXELS: tl.constexpr,
    ENTRIES: tl.constexpr,
):
    dtype = results.dtype.element_ty
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    output = tl.arange(0, PADDED)[None, :]
    total = tl.zeros((PIXELS, PADDED), tl.float32)
    for first in range(0, 9 * INPUTS, ENTRIES):
        entry = tl.multiple_of(first, ENTRIES) + tl.arange(0, ENTRIES)
        patches = _patches(maps, pixel, entry, pixels, HEIGHT, WIDTH, INPUTS, STRIDE).to(dtype)
        if RELU:
            patches = _relu(patches)
        entry = entry[:, None]
        if BACKWARD:
            # The input's gradient is a convolution with the filters mirrored, and their channels swapped.
            at = (entry % INPUTS * 9 + 8 - entry // INPUTS) * OUTPUTS + output
        else:
            at = output * (9 * INPUTS) + entry
        filters = tl.load(weights + at, (entry < 9 * INPUTS) & (output < OUTPUTS), other=0.0).to(dtype)
        total = tl.dot(patches, filters, total, input_precision=PRODUCTS)
    if maps.dtype.element_ty == tl.uint8:
        total *= 1 / 255
    at = pixel[:, None] * OUTPUTS + output
    live = (pixel[:, None] < pixels) & (output < OUTPUTS)
    if biases is not None:
        total += tl.load(biases + output, output < OUTPUTS, other=0.0)
    if gates is not None:
        total = tl.where(tl.load(gates + at, live, other=0.0) > 0, total, 0.0)
    if added is not None:
        total += tl.load(added + at, live, other=0.0).to(tl.float32)
    tl.store(results + at, total.to(dtype), live)


@triton.jit(do_not_specialize=["pixels"])
def _weight_gradient(
    maps,
    gradients,
    sums,
    pixels,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED: tl.constexpr,
    STRIDE: tl.constexpr,
    RELU: tl.constexpr,
    PRODUCTS: tl.constexpr,
    PIXELS: tl.constexpr,
    ENTRIES: tl.constexpr,
):
    """Sum one part of the pixels. The bias counts as the weight of one more entry, which is always 1."""
    dtype = gradients.dtype.element_ty
    SIZE: tl.constexpr = 9 * INPUTS
    ONE: tl.constexpr = 255 if maps.dtype.element_ty == tl.uint8 else 1
    entry = tl.program_id(0) * ENTRIES + tl.arange(0, ENTRIES)
    output = tl.arange(0, PADDED)[None, :]
    total = tl.zeros((ENTRIES, PADDED), tl.float32)
    for first in range(tl.program_id(1) * PIXELS, pixels, tl.num_programs(1) * PIXELS):
        pixel = first + tl.arange(0, PIXELS)
        patches = _patches(maps, pixel, entry, pixels, HEIGHT, WIDTH, INPUTS, STRIDE).to(dtype)
        if RELU:
            patches = _relu(patches)
        patches = tl.where(entry[None, :] == SIZE, tl.full(patches.shape, ONE, dtype), patches)
        live = (pixel[:, None] < pixels) & (output < OUTPUTS)
        gradient = tl.load(gradients + pixel[:, None] * OUTPUTS + output, live, other=0.0)
        total = tl.dot(tl.trans(patches), gradient, total, input_precision=PRODUCTS)
    entry = entry[:, None]
    at = tl.where(entry < SIZE, output * SIZE + entry, OUTPUTS * SIZE + output)
    part = sums + tl.program_id(1) * (OUTPUTS * (SIZE + 1))
    tl.store(part + at, total / ONE, (entry <= SIZE) & (output < OUTPUTS))


@triton.jit(do_not_specialize=["pixels"])
def _pool(
    maps,
    results,
    places,
    pixels,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
):
    ROWS: tl.constexpr = (HEIGHT + 1) // 2
    COLUMNS: tl.constexpr = (WIDTH + 1) // 2
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    pixel = at // CHANNELS
    live = pixel < pixels
    best = tl.full((TILE,), -float("inf"), tl.float32)
    best_place = tl.full((TILE,), 4, tl.int32)
    for place in tl.static_range(9):
        y = pixel // COLUMNS % ROWS * 2 + (place // 3 - 1)
        x = pixel % COLUMNS * 2 + (place % 3 - 1)
        source = ((pixel // (ROWS * COLUMNS) * HEIGHT + y) * WIDTH + x) * CHANNELS + at % CHANNELS
        inside = live & (y >= 0) & (y < HEIGHT) & (x >= 0) & (x < WIDTH)
        value = tl.load(maps + source, inside, other=-float("inf")).to(tl.float32)
        # As in torch, the first of equal values wins, and a NaN beats any number.
        wins = (value > best) | (value != value)
        best = tl.where(wins, value, best)
        best_place = tl.where(wins, place, best_place)
    tl.store(results + at, best.to(results.dtype.element_ty), live)
    tl.store(places + at, best_place.to(tl.int8), live)


@triton.jit(do_not_specialize=["pixels"])
def _pool_gradient(
    gradients,
    places,
    results,
    pixels,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Each value collects the gradients of the windows, at most four, in which it was the maximum."""
    ROWS: tl.constexpr = (HEIGHT + 1) // 2
    COLUMNS: tl.constexpr = (WIDTH + 1) // 2
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    pixel = at // CHANNELS
    live = pixel < pixels
    y = pixel // WIDTH % HEIGHT
    x = pixel % WIDTH
    total = tl.zeros((TILE,), tl.float32)
    for window in tl.static_range(4):
        row = y // 2 + window // 2
        column = x // 2 + window % 2
        down = y - 2 * row + 1
        right = x - 2 * column + 1
        inside = live & (down >= 0) & (right >= 0) & (row < ROWS) & (column < COLUMNS)
        source = ((pixel // (HEIGHT * WIDTH) * ROWS + row) * COLUMNS + column) * CHANNELS + at % CHANNELS
        won = tl.load(places + source, inside, other=9) == 3 * down + right
        total += tl.where(won, tl.load(gradients + source, inside, other=0.0).to(tl.float32), 0.0)
    tl.store(results + at, total.to(results.dtype.element_ty), live)
