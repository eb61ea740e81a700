#pragma once

// Marks a function to be compiled twice, so that its loops use AVX2 on a CPU that has it.
// Clang cannot clone templates, and a clone is chosen before ThreadSanitizer has started.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define SHARDMESH_CLONES [[gnu::target_clones("avx2", "default")]]
#else
#define SHARDMESH_CLONES
#endif
