# Fused multiply-adds would give the CPU and the GPU different random numbers.
set_source_files_properties(generate.cc TARGET_DIRECTORY shardmesh PROPERTIES COMPILE_OPTIONS
  "-ffp-contract=off;-fno-math-errno;-fno-trapping-math;$<$<NOT:$<CONFIG:Debug>>:-O3>"
  SKIP_PRECOMPILE_HEADERS ON)

if(SHARDMESH_HAS_CUDA)
  target_sources(shardmesh PRIVATE cuda/kernel.cu)
  set_source_files_properties(cuda/kernel.cu TARGET_DIRECTORY shardmesh PROPERTIES COMPILE_OPTIONS
    --fmad=false)
else()
  target_sources(shardmesh PRIVATE cuda/no_cuda.cc)
endif()
