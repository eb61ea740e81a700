"""Launches compiled GPU kernels: on arrays, on every shard of DTensors, or inside `jax.jit`.

It has all the names of jaxlib's Triton module. Only `from_jit` needs Triton itself.
"""

from shardmesh._core import (
    Shard,
    ShardedCall,
    ShardView,
    TritonAutotunedKernelCall,
    TritonKernel,
    TritonKernelCall,
    TritonParameter,
    create_array_parameter,
    create_scalar_parameter,
    create_tma_descriptor_parameter,
    from_opaque,
    from_proto,
    get_arch_details,
    get_compute_capability,
    get_custom_call,
    get_serialized_metadata,
    registrations,
)
from shardmesh._triton_jit import Descriptor, JitCall, from_jit

__all__ = [
    "Descriptor",
    "JitCall",
    "Shard",
    "ShardView",
    "ShardedCall",
    "TritonAutotunedKernelCall",
    "TritonKernel",
    "TritonKernelCall",
    "TritonParameter",
    "create_array_parameter",
    "create_scalar_parameter",
    "create_tma_descriptor_parameter",
    "from_jit",
    "from_opaque",
    "from_proto",
    "get_arch_details",
    "get_compute_capability",
    "get_custom_call",
    "get_serialized_metadata",
    "registrations",
]
