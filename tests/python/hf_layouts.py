"""Random matrices in each safetensors layout.

A writer takes a generator and a shape. It returns the tensors by suffix, and the weights that they
stand for. Scales keep a product about as large as its input.
"""

from functools import partial

import numpy as np
from containers import Tensor, floats

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def e4m3(codes):
    exponent, mantissa = (codes >> 3 & 15).astype(int), codes & 7
    size = np.where(exponent == 0, mantissa / 512, (8 + mantissa) * 2.0 ** (exponent - 10))
    return np.where(codes & 128, -size, size)


def pack(codes, bits, dtype):
    """Each row as a little-endian bit stream, padded to whole elements of `dtype`."""
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1).astype(np.uint8)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % (8 * np.dtype(dtype).itemsize))])
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(dtype)


def grid(shape, block):
    return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))


def spread(values, shape, block):
    return values.repeat(block[0], axis=0).repeat(block[1], axis=1)[: shape[0], : shape[1]]


def float_scales(rng, shape, block, typical_code, dtype):
    values = rng.uniform(0.5, 1.5, grid(shape, block)) / typical_code / np.sqrt(shape[1])
    tensor, exact = floats(values, dtype)
    return tensor, spread(exact, shape, block)


def power_scales(rng, shape, block, typical_code, dtype):
    middle = 127 - round(np.log2(typical_code * np.sqrt(shape[1])))
    codes = rng.integers(middle - 1, middle + 2, grid(shape, block))
    return Tensor(dtype, codes.astype(np.uint8)), spread(2.0 ** (codes - 127), shape, block)


def plain(rng, shape, dtype="BF16"):
    tensor, weights = floats(rng.normal(size=shape) / np.sqrt(shape[1]), dtype)
    return {".weight": tensor}, weights


def fp8(rng, shape, block, suffix, scale_dtype):
    block = (block[0] or shape[0], block[1] or shape[1])
    codes = (rng.integers(0, 127, shape) + 128 * rng.integers(0, 2, shape)).astype(np.uint8)
    make = power_scales if scale_dtype in ("F8_E8M0", "U8") else float_scales
    tensor, scales = make(rng, shape, block, 100, scale_dtype)
    return {".weight": Tensor("F8_E4M3", codes), suffix: tensor}, e4m3(codes) * scales


def int8(rng, shape):
    codes = rng.integers(-128, 128, shape).astype(np.int8)
    tensor, scales = float_scales(rng, shape, (1, shape[1]), 74, "BF16")
    return {".weight": Tensor("I8", codes), ".weight_scale": tensor}, codes * scales


def mxfp4(rng, shape, suffixes, dtypes):
    codes = rng.integers(0, 16, shape)
    packed = pack(codes, 4, np.uint32 if dtypes[0] == "U32" else np.uint8)
    if suffixes[0] == "_blocks":
        packed = packed.reshape(shape[0], -1, 16)
    tensor, scales = power_scales(rng, shape, (1, 32), 3, dtypes[1])
    return {suffixes[0]: Tensor(dtypes[0], packed), suffixes[1]: tensor}, E2M1[codes] * scales


def nvfp4(rng, shape, modelopt):
    codes = rng.integers(0, 16, shape)
    packed = Tensor("U8", pack(codes, 4, np.uint8))
    scales = rng.integers(48, 64, grid(shape, (1, 16))).astype(np.uint8)
    weights = E2M1[codes] * spread(e4m3(scales), shape, (1, 16))
    size = rng.uniform(2, 4) * np.sqrt(shape[1])
    tensors = {".weight_scale": Tensor("F8_E4M3", scales)}
    if modelopt:
        factor, exact = floats(1 / size, "F32")
        tensors |= {".weight": packed, ".weight_scale_2": factor, ".input_scale": factor}
        return tensors, weights * exact
    divisor, exact = floats([size], "F32")
    tensors |= {".weight_packed": packed, ".weight_global_scale": divisor}
    return tensors | {".input_global_scale": divisor}, weights / exact


def grouped_integers(rng, shape, bits, group, scattered):
    """Codes, zero points [rows, groups], scales, each column's group, and those scales spread."""
    groups = np.arange(shape[1]) // group
    groups = rng.permutation(groups) if scattered else groups
    middle = 1 << (bits - 1)
    reach = min(3, middle - 1)
    zeros = rng.integers(middle - reach, middle + reach + 1, grid(shape, (1, group)))
    tensor, scales = float_scales(rng, shape, (1, group), 0.6 * middle, "F16")
    return rng.integers(0, 2 * middle, shape), zeros, tensor, groups, scales[:, groups * group]


def compressed(rng, shape, bits=4, group=32, symmetric=True, scattered=False):
    codes, zeros, tensor, groups, scales = grouped_integers(rng, shape, bits, group, scattered)
    tensors = {
        ".weight_packed": Tensor("I32", pack(codes, bits, np.int32)),
        ".weight_scale": tensor,
        ".weight_shape": Tensor("I64", np.array(shape, np.int64)),
    }
    if symmetric:
        zeros[:] = 1 << (bits - 1)
    else:
        tensors[".weight_zero_point"] = Tensor("I32", pack(zeros.T, bits, np.int32).T)
    if scattered:
        tensors[".weight_g_idx"] = Tensor("I32", groups.astype(np.int32))
    return tensors, (codes - zeros[:, groups]) * scales


def gptq(rng, shape, group=32, scattered=False, stored_less=1, bits=4, zeros=None, g_idx=True):
    """`zeros` lists the zero points to draw from. `stored_less` may be a list to draw from too."""
    group = group or shape[1]
    codes, points, tensor, groups, scales = grouped_integers(rng, shape, bits, group, scattered)
    points = points if zeros is None else rng.choice(zeros, points.shape)
    less = (
        np.full(points.shape, stored_less)
        if np.isscalar(stored_less)
        else rng.choice(stored_less, points.shape)
    )
    if bits == 3:
        stored = pack((points - less).T, bits, np.uint32)
    else:  # whole words are subtracted, so a zero point of 0 borrows
        stored = pack(points.T, bits, np.uint32) - pack(less.T, bits, np.uint32)
    tensors = {
        ".qweight": Tensor("I32", pack(codes, bits, np.int32).T),
        ".qzeros": Tensor("I32", stored.view(np.int32)),
        ".scales": Tensor("F16", tensor.data.T),
        ".bias": Tensor("F16", np.zeros(shape[0], np.float16)),
    }
    if g_idx:
        tensors[".g_idx"] = Tensor("I32", groups.astype(np.int32))
    return tensors, (codes - points[:, groups]) * scales


def awq(rng, shape):
    codes, zeros, tensor, groups, scales = grouped_integers(rng, shape, 4, 32, False)
    order = np.arange(shape[0]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    return {
        ".qweight": Tensor("I32", pack(codes[order].T, 4, np.int32)),
        ".qzeros": Tensor("I32", pack(zeros[order].T, 4, np.int32)),
        ".scales": Tensor("F16", tensor.data.T),
    }, (codes - zeros[:, groups]) * scales


def mlx(rng, shape, bits, dtype="BF16"):
    block, middle = (1, 32), (2**bits - 1) / 2
    codes = rng.integers(0, 2**bits, shape)
    steps = rng.choice([-1.9, -1.3, 1.1, 1.7], grid(shape, block)) / middle / np.sqrt(shape[1])
    scale_tensor, scales = floats(steps, dtype)
    bias_tensor, biases = floats(-middle * steps, dtype)
    return {
        ".weight": Tensor("U32", pack(codes, bits, np.uint32)),
        ".scales": scale_tensor,
        ".biases": bias_tensor,
    }, codes * spread(scales, shape, block) + spread(biases, shape, block)


def mlx_mxfp8(rng, shape):
    tensors, weights = fp8(rng, shape, (1, 32), ".scales", "U8")
    return tensors | {".weight": Tensor("U32", tensors[".weight"].data.view(np.uint32))}, weights


def mlx_nvfp4(rng, shape):
    codes = rng.integers(0, 16, shape)
    scales = rng.integers(8, 24, grid(shape, (1, 16))).astype(np.uint8)
    tensors = {".weight": Tensor("U32", pack(codes, 4, np.uint32)), ".scales": Tensor("U8", scales)}
    return tensors, E2M1[codes] * spread(e4m3(scales), shape, (1, 16))


def colibri(rng, shape, bits, group=None):
    middle = 1 << (bits - 1)
    values = rng.integers(-middle, middle, shape)
    codes = values & 255 if bits == 8 else values + middle
    tensor, scales = float_scales(rng, shape, (1, group or shape[1]), 0.6 * middle, "F32")
    return {
        ".weight": Tensor("U8", pack(codes, bits, np.uint8).ravel()),
        ".weight.qs": Tensor("F32", tensor.data.ravel()),
    }, values * scales


def method(name, **options):
    return {"quantization_config": {"quant_method": name, **options}}


def scheme(name, **weights):
    return method("compressed-tensors", format=name, config_groups={"all": {"weights": weights}})


FP8_BLOCKS = partial(fp8, block=(48, 40), suffix=".weight_scale_inv")
FP8_CONFIG = method("fp8", weight_block_size=[48, 40])
FP8_SCALED = partial(fp8, suffix=".weight_scale", scale_dtype="F32")
MXFP8 = partial(fp8, block=(1, 32), suffix=".weight_scale", scale_dtype="U8")
INT4_CONFIG = partial(scheme, "pack-quantized", num_bits=4, group_size=32)
GPTQ_CONFIG = partial(method, "gptq", bits=4, group_size=32)

# name -> (writer, what the config says), for layouts that any family may use
LAYOUTS = {
    "f32": (partial(plain, dtype="F32"), {}),
    "f16": (partial(plain, dtype="F16"), {}),
    "fp8-block": (partial(FP8_BLOCKS, scale_dtype="F32"), FP8_CONFIG),
    "fp8-block-bf16": (partial(FP8_BLOCKS, scale_dtype="BF16"), FP8_CONFIG),
    "fp8-channel": (partial(FP8_SCALED, block=(1, None)), scheme("float-quantized", num_bits=8)),
    "fp8-tensor": (partial(FP8_SCALED, block=(None, None)), method("modelopt", quant_algo="FP8")),
    "fp8-compressed-block": (
        partial(FP8_SCALED, block=(32, 32)),
        scheme("float-quantized", block_structure=[32, 32]),
    ),
    "fp8-mx-compressed": (MXFP8, scheme("mxfp8-quantized", num_bits=8, group_size=32)),
    "fp8-mx-modelopt": (MXFP8, method("modelopt", quant_algo="MXFP8")),
    "fp8-mx": (partial(MXFP8, suffix=".weight_scale_inv"), method("mxfp8")),
    "int8": (int8, scheme("int-quantized", num_bits=8)),
    "nvfp4-modelopt": (partial(nvfp4, modelopt=True), {}),
    "nvfp4-compressed": (partial(nvfp4, modelopt=False), scheme("nvfp4-pack-quantized")),
    "mxfp4-compressed": (
        partial(mxfp4, suffixes=(".weight_packed", ".weight_scale"), dtypes=("U8", "U8")),
        scheme("mxfp4-pack-quantized"),
    ),
    "int4": (compressed, INT4_CONFIG()),
    "int4-no-config": (compressed, {}),
    "int4-short-last-group": (partial(compressed, group=40), INT4_CONFIG(group_size=40)),
    "int4-zero-point": (partial(compressed, symmetric=False), INT4_CONFIG(symmetric=False)),
    "int4-act-order": (partial(compressed, scattered=True), INT4_CONFIG(actorder="group")),
    "int8-packed": (partial(compressed, bits=8), INT4_CONFIG(num_bits=8)),
    "int8-packed-zero-point": (
        partial(compressed, bits=8, symmetric=False),
        INT4_CONFIG(num_bits=8, symmetric=False),
    ),
    "gptq": (gptq, GPTQ_CONFIG()),
    "gptq-act-order": (partial(gptq, scattered=True), GPTQ_CONFIG(desc_act=True)),
    "gptq-whole-row": (partial(gptq, group=None), GPTQ_CONFIG(group_size=-1)),
    "gptq-v2": (partial(gptq, stored_less=0), GPTQ_CONFIG(checkpoint_format="gptq_v2")),
    "gptq-2": (partial(gptq, bits=2), GPTQ_CONFIG(bits=2, sym=False)),
    "gptq-3-v2": (
        partial(gptq, bits=3, stored_less=0),
        GPTQ_CONFIG(bits=3, sym=False, format="gptq_v2"),
    ),
    "gptq-8": (partial(gptq, bits=8), GPTQ_CONFIG(bits=8, sym=False)),
    "awq": (awq, method("awq", bits=4, group_size=32, version="GEMM", zero_point=True)),
}
