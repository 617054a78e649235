"""A whole MoE layer on vLLM 0.35's Triton (bf16) and Marlin (int4, mxfp4) backends.

The calls follow vLLM's GateLinear, routers, TritonExperts.apply and MarlinExperts.apply.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm import _custom_ops as ops
from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16
from vllm.model_executor.layers.fused_moe.activation import (
    ApplyMoEActivationConfig,
    MoEActivation,
    apply_moe_activation,
)
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.fused_moe.fused_moe import (
    _prepare_expert_assignment,
    invoke_fused_moe_triton_kernel,
    try_get_optimal_moe_config,
)
from vllm.model_executor.layers.fused_moe.router.dsv4_topk import dsv4_topk
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
from vllm.scalar_type import scalar_types
from vllm.triton_utils import tl

DEVICE = "cuda"
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
LEVELS = {"int4": [c - 8.0 for c in range(16)], "mxfp4": E2M1 + [-v for v in E2M1]}  # by code
GROUP = {"int4": 128, "mxfp4": 32}
TYPE = {"int4": scalar_types.uint4b8, "mxfp4": scalar_types.float4_e2m1f}

Matrices = tuple[Tensor, Tensor | None]  # every expert's weights, and their scales


def router_logits(shape: Any, x: Tensor) -> Tensor:
    """In the type that vLLM's model uses: bf16 for Qwen3, float32 for DeepSeek-V4."""
    if shape.score == "softmax":
        return functional.linear(x, shape.router)
    if len(x) <= 16 and ll_bf16.is_available():
        logits: Tensor = ll_bf16.ll_bf16_gemm(x, shape.router)
        return logits
    return torch.mm(x, shape.router.T, out_dtype=torch.float32)


def triton_experts(
    x: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, ids: Tensor, activation: Any
) -> Tensor:
    """TritonExperts.apply, since the function fused_experts takes no limit."""
    (tokens, top_k), (experts, hidden, width) = ids.shape, w2.shape
    config = try_get_optimal_moe_config(w1.shape, w2.shape, top_k, None, tokens)
    blocks = _prepare_expert_assignment(ids, config, tokens, top_k, experts, None)
    product = partial(
        invoke_fused_moe_triton_kernel,
        config=config,
        compute_type=tl.bfloat16,
        use_fp8_w8a8=False,
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        per_channel_quant=False,
    )
    cache = x.new_empty(tokens * top_k * max(2 * width, hidden))
    gate_up = cache[: tokens * top_k * 2 * width].view(tokens, top_k, -1)
    down = cache[: tokens * top_k * hidden].view(tokens, top_k, -1)
    inner, out = x.new_empty(tokens * top_k, width), torch.empty_like(x)
    product(x, w1, gate_up, None, None, None, *blocks, False, top_k)
    apply_moe_activation(
        MoEActivation.SILU, inner, gate_up.flatten(0, 1), activation_config=activation
    )
    product(inner, w2, down, None, None, topk_weights, *blocks, True, 1)
    ops.moe_sum(down, out)
    return out


def assemble(
    shape: Any, weights: str, gate_up: Matrices, down: Matrices
) -> Callable[[Tensor], Tensor]:
    (w1, w1_scale), (w2, w2_scale) = gate_up, down
    activation = ApplyMoEActivationConfig(clamp_limit=float(shape.limit) or None)
    bias = torch.zeros(shape.experts, dtype=torch.float32, device=w1.device)
    locks = marlin_utils.get_marlin_workspace(w1.device)

    def layer(x: Tensor) -> Tensor:
        logits = router_logits(shape, x)
        if shape.score == "softmax":
            topk_weights, ids, _ = fused_topk(x, logits, shape.top_k, renormalize=True)
        else:
            topk_weights, ids = dsv4_topk(logits, bias, torch.int32, routed_scaling_factor=1.0)
        if weights == "bf16":
            return triton_experts(x, w1, w2, topk_weights, ids, activation)
        out = torch.empty_like(x)
        fused_marlin_moe(
            x,
            w1,
            w2,
            bias1=None,
            bias2=None,
            w1_scale=w1_scale,
            w2_scale=w2_scale,
            topk_weights=topk_weights,
            topk_ids=ids,
            quant_type_id=TYPE[weights].id,
            activation_config=activation,
            moe_sum=lambda parts, total, *_: ops.moe_sum(parts, total),
            workspace=locks,
            output=out,
        )
        return out

    return layer


def random_matrices(weights: str, experts: int, rows: int, columns: int) -> Matrices:
    """Already in the kernel's layout, with a deviation near columns ** -0.5."""
    if weights == "bf16":
        dense = torch.empty(experts, rows, columns, dtype=torch.bfloat16, device=DEVICE)
        return dense.normal_(std=columns**-0.5), None
    size = (experts, columns // 16, rows * 2)
    codes = torch.randint(-(2**31), 2**31 - 1, size, dtype=torch.int32, device=DEVICE)
    scale = columns**-0.5 / torch.tensor(LEVELS[weights]).std().item()
    scales = torch.empty(experts, columns // GROUP[weights], rows, device=DEVICE)
    scales.uniform_(0.5 * scale, 1.5 * scale)
    if weights == "int4":
        return codes, scales.bfloat16()
    return codes, scales.log2_().add_(127.5).byte().view(torch.float8_e8m0fnu)


def build(shape: Any, weights: str) -> Callable[[Tensor], Tensor]:
    """A layer of random weights, from bf16 [tokens, hidden] to the same.

    `shape` has hidden, intermediate_size, experts, top_k, score, limit, shared and router.
    """
    if shape.shared:
        raise ValueError("a shared expert is not supported: vLLM runs it outside its MoE kernels")
    if shape.score != "softmax" and (shape.score, shape.top_k) != ("sqrt_softplus", 6):
        raise ValueError(f"no router for {shape.score} with top {shape.top_k}")
    gate_up = random_matrices(weights, shape.experts, 2 * shape.intermediate_size, shape.hidden)
    down = random_matrices(weights, shape.experts, shape.hidden, shape.intermediate_size)
    return assemble(shape, weights, gate_up, down)


def quantize(weights: str, experts: int, rows: int, columns: int) -> tuple[Matrices, Tensor]:
    """Random matrices, quantised and repacked for the kernel, and the values that they hold."""
    dense, _ = random_matrices("bf16", experts, rows, columns)
    if weights == "bf16":
        return (dense, None), dense.float()
    levels, group = torch.tensor(LEVELS[weights], device=DEVICE), GROUP[weights]
    blocks = dense.float().view(experts, rows, -1, group)
    scales = blocks.abs().amax(-1, keepdim=True) / levels.max()
    scales = (scales if weights == "int4" else scales.log2().ceil().exp2()).bfloat16()
    codes = torch.stack([(b[..., None] - levels).abs().argmin(-1) for b in blocks / scales])
    values = (levels[codes] * scales).flatten(-2)
    words = (codes[..., ::2] | codes[..., 1::2] << 4).byte().flatten(-2).view(torch.int32)
    packed = ops.gptq_marlin_moe_repack(words.mT.contiguous(), columns, rows, 4)
    scales = marlin_utils.marlin_moe_permute_scales(scales[..., 0].mT, columns, rows, group)
    if weights == "mxfp4":
        scales = marlin_utils_fp4.mxfp4_marlin_process_scales(scales).view(experts, -1, rows)
    return (packed, scales), values


def reference(shape: Any, w1: Tensor, w2: Tensor, x: Tensor) -> Tensor:
    logits = router_logits(shape, x).float()
    scores = logits.softmax(-1) if shape.score == "softmax" else functional.softplus(logits).sqrt()
    ids = logits.argsort(dim=-1, descending=True, stable=True)[:, : shape.top_k]  # ties as vLLM
    chosen = torch.zeros_like(scores).scatter(1, ids, scores.gather(1, ids))
    gate, up = (x.float() @ w1.mT).chunk(2, -1)  # [experts, tokens, intermediate_size]
    if shape.limit:
        gate, up = gate.clamp(max=shape.limit), up.clamp(-shape.limit, shape.limit)
    parts = (functional.silu(gate) * up) @ w2.mT
    return torch.einsum("te,eth->th", chosen / chosen.sum(-1, keepdim=True), parts)


def check(weights: str) -> float:
    """The worst relative error against plain torch, over both routers and 1, 32 and 512 tokens."""
    errors = []
    hidden = 256
    for experts, width, top_k, score, limit in (
        (128, 768, 8, "softmax", 0),  # has a tuned table
        (256, 256, 6, "sqrt_softplus", 1),  # a limit low enough to clamp
    ):
        router = random_matrices("bf16", 1, experts, hidden)[0][0]
        shape = SimpleNamespace(
            experts=experts, top_k=top_k, score=score, limit=limit, router=router
        )
        gate_up, w1 = quantize(weights, experts, 2 * width, hidden)
        down, w2 = quantize(weights, experts, hidden, width)
        layer = assemble(shape, weights, gate_up, down)
        for tokens in (1, 32, 512):
            x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=DEVICE)
            want = reference(shape, w1, w2, x)
            errors.append((layer(x) - want).norm() / want.norm())
    return torch.stack(errors).max().item()
