"""Kernel packages for the tests: each is a manifest and its other files."""

from ptx_kernels import BUMP

# y[i, j] = x[i, j] * factor + shift. Mode "index" adds the global i, and "size" the global rows.
AFFINE = (
    {
        "format": 1,
        "op": "example.Affine",
        "types": {"T": ["float16", "float32", "int32"]},
        "inputs": {
            "x": {"dtype": "T", "dims": ["rows", "n"]},
            "negate": {"type": "bool", "default": False},
        },
        "outputs": {"y": {"dtype": "T", "dims": ["rows", "n"]}},
        "attrs": {
            "factor": {"type": "fp32", "default": 2},
            "mode": {"type": "string", "values": ["plain", "index", "size"], "default": "plain"},
        },
        "args": {"shift": {"type": "i32"}},
        "sharding": {"rows": "parallel"},
        "variants": [
            {
                "when": "n <= 1024",
                "kind": "cuda",
                "file": "affine.cu",
                "entry": "affine",
                "constants": {"WIDTH": "n", "BY_INDEX": "mode == 'index'"},
                "num_warps": "cdiv(WIDTH, 32)",
                "grid": ["rows"],
                "params": [
                    "x",
                    "y",
                    "factor",
                    "negate",
                    "i32:shift + (mode == 'size' ? global(rows) : 0)",
                    "i64:offset(rows)",
                ],
            }
        ],
    },
    {
        "affine.cu": """#include "lib/affine.cuh"
extern "C" __global__ void affine(const T* x, T* y, float factor, bool negate, int shift,
                                  long long first) {
  const int at = blockIdx.x * WIDTH + threadIdx.x;
  if (threadIdx.x >= WIDTH) return;
  y[at] = apply(x[at], negate ? -factor : factor, shift + (BY_INDEX ? first + blockIdx.x : 0));
}
""",
        "lib/affine.cuh": "__device__ T apply(float x, float a, int b) { return x * a + b; }\n",
    },
)

# The largest of each row, as many times and in the type that the caller asks for.
ROW_MAX = (
    {
        "format": 1,
        "op": "example.RowMax",
        "types": {"U": ["float32", "int32"]},
        "inputs": {"x": {"dtype": "int32", "dims": ["rows", "k"]}},
        "outputs": {"peak": {"dtype": "U", "dims": ["rows", "copies"]}},
        "sharding": {"rows": "parallel", "k": "max"},
        "autotune": True,
        "variants": [
            {
                "kind": "cuda",
                "file": "row_max.cu",
                "entry": "row_max",
                "num_warps": warps,
                "grid": ["rows"],
                "params": ["peak", "x", "i32:k", "i32:copies"],
            }
            for warps in (1, 2)
        ],
    },
    {
        "row_max.cu": """
extern "C" __global__ void row_max(U* peak, const int* x, int k, int copies) {
  int most = x[blockIdx.x * k];
  for (int i = 1; i < k; ++i) most = max(most, x[blockIdx.x * k + i]);
  for (int i = threadIdx.x; i < copies; i += blockDim.x) peak[blockIdx.x * copies + i] = most;
}
"""
    },
)

# 2 * count elements of value `amount`, from PTX.
FILL = (
    {
        "format": 1,
        "op": "example.Fill",
        "args": {"count": {"type": "i32"}, "amount": {"type": "u32"}},
        "outputs": {"out": {"dtype": "int32", "dims": ["n"]}},
        "extents": {"n": "2 * count"},
        "variants": [
            {
                "kind": "ptx",
                "file": "bump.ptx",
                "entry": "bump",
                "grid": ["n"],
                "params": ["zeroed:out", "amount"],
            }
        ],
    },
    {"bump.ptx": BUMP},
)
