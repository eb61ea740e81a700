"""A worker whose experts and FP8 layers compute in plain PyTorch."""

import torch
from torch.nn import functional
from vllm import _cpu_ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.platforms.interface import PlatformEnum
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_on_cpu import decoding


def dequantized(codes, scales, dtype):
    spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return (codes.float() * spread[..., : codes.shape[-2], : codes.shape[-1]]).to(dtype)


def fp8_experts(out, x, w13, w2, weights, ids, _method, w13_scales, w2_scales, *_):
    w13, w2 = dequantized(w13, w13_scales, x.dtype), dequantized(w2, w2_scales, x.dtype)
    out.zero_()
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        gate, up = functional.linear(x[tokens], w13[expert]).chunk(2, -1)
        y = functional.linear(functional.silu(gate) * up, w2[expert])
        out[tokens] += (y * weights[tokens, slots, None]).to(out.dtype)


class Fp8Linear(CPUFp8BlockScaledMMKernel):
    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None, **_):
        return functional.linear(
            x, dequantized(layer.weight, layer.weight_scale_inv, x.dtype), bias
        )


class Worker(CPUWorker):
    def save_parameters(self, folder):
        parameters = self.model_runner.get_model().named_parameters()
        torch.save({name: p.data for name, p in parameters}, f"{folder}/{self.rank}.pt")


for name, function in vars(decoding).items():
    if "cpu" in name.split("_"):
        setattr(_cpu_ops, name, function)
torch.ops._C.init_cpu_memory_env = lambda nodes: None
linear.register_linear_kernel(Fp8Linear, PlatformEnum.CPU, "fp8_block")
cpu_moe.CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
cpu_moe.prepare_fp8_moe_layer_for_cpu = lambda w13, w2: (w13, w2)
cpu_moe.fused_experts_cpu = fp8_experts
