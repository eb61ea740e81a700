"""Small kernels in PTX, so that launching can be tested with no compiler."""

from shardmesh import triton as st

# out[block] += amount, with one thread of each block.
BUMP = """
.version 7.8
.target sm_80
.address_size 64
.visible .entry bump(.param .u64 out, .param .u32 amount) {
  .reg .b32 %r<5>;
  .reg .b64 %a<3>;
  .reg .pred %p;
  mov.u32 %r0, %tid.x;
  setp.ne.u32 %p, %r0, 0;
  @%p ret;
  ld.param.u64 %a0, [out];
  ld.param.u32 %r1, [amount];
  mov.u32 %r2, %ctaid.x;
  mad.wide.u32 %a1, %r2, 4, %a0;
  red.global.add.u32 [%a1], %r1;
  ret;
}
"""

# out[block] = 100 * (blocks in the cluster) + (this one's rank in it).
CLUSTER_RANKS = """
.version 7.8
.target sm_90
.address_size 64
.visible .entry cluster_ranks(.param .u64 out) {
  .reg .b32 %r<4>;
  .reg .b64 %a<2>;
  ld.param.u64 %a0, [out];
  mov.u32 %r0, %ctaid.x;
  mov.u32 %r1, %cluster_nctarank;
  mov.u32 %r2, %cluster_ctarank;
  mad.lo.u32 %r3, %r1, 100, %r2;
  mad.wide.u32 %a1, %r0, 4, %a0;
  st.global.u32 [%a1], %r3;
  ret;
}
"""


def bump(blocks, amount, *, zero=0, align=0, warps=1, shared=0, dtype="u32", ptx=BUMP):
    kernel = st.TritonKernel("bump", warps, 1, shared, ptx, "", 80)
    parameters = [st.create_array_parameter(zero, align), st.create_scalar_parameter(amount, dtype)]
    return st.TritonKernelCall(kernel, blocks, 1, 1, parameters)
