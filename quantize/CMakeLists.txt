# Fused multiply-adds would give the CPU and the GPU different codes.
set_source_files_properties(cpu_kernel.cc TARGET_DIRECTORY shardmesh PROPERTIES COMPILE_OPTIONS
  "-ffp-contract=off;-fno-math-errno;-fno-trapping-math;$<$<NOT:$<CONFIG:Debug>>:-O3>"
  SKIP_PRECOMPILE_HEADERS ON)

if(SHARDMESH_HAS_CUDA)
  target_sources(shardmesh PRIVATE cuda/gpu_kernel.cc cuda/tiling.cc cuda/kernels.cu)
  set_source_files_properties(cuda/kernels.cu TARGET_DIRECTORY shardmesh PROPERTIES COMPILE_OPTIONS
    --fmad=false)
else()
  target_sources(shardmesh PRIVATE cuda/no_cuda.cc)
endif()
