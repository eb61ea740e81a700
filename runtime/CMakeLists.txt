target_sources(shardmesh PRIVATE cpu/cpu_backend.cc cpu/rows.cc cpu/thread_pool.cc
  cuda/box_draft.cc cuda/box_strips.cc cuda/box_table.cc cuda/box_weave.cc)
set_source_files_properties(cpu/rows.cc TARGET_DIRECTORY shardmesh PROPERTIES COMPILE_OPTIONS
  "$<$<NOT:$<CONFIG:Debug>>:-O3>")

if(SHARDMESH_HAS_CUDA)
  target_sources(shardmesh PRIVATE cuda/box_kernel.cu cuda/context.cc cuda/cuda_backend.cc
    cuda/cuda_program.cc cuda/cuda_queue.cc cuda/cuda_sharing.cc cuda/gate_kernel.cu cuda/gpu.cc
    cuda/pinned.cc)
  # Linked statically, so the library loads on a machine with no CUDA at all.
  target_link_libraries(shardmesh PRIVATE CUDA::cudart_static)
  # Warning 128 is for code that only some template instances reach.
  target_compile_options(shardmesh PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--threads=2 --expt-relaxed-constexpr --diag-suppress=128>)
  set_source_files_properties(cuda/box_kernel.cu TARGET_DIRECTORY shardmesh PROPERTIES
    COMPILE_OPTIONS -Xptxas=--warn-on-spills)
else()
  target_sources(shardmesh PRIVATE cuda/no_cuda.cc)
endif()
