shardmesh_add_folders(direct gloo health start store)
target_sources(shardmesh PRIVATE nccl/roster.cc)

if(SHARDMESH_HAS_CUDA)
  target_sources(shardmesh PRIVATE nccl/job_link.cc nccl/local_link.cc nccl/nccl_api.cc
                                   nccl/pair.cc)
  target_include_directories(shardmesh SYSTEM PRIVATE ${SHARDMESH_NCCL_INCLUDE_DIR})
else()
  target_sources(shardmesh PRIVATE nccl/no_nccl.cc)
endif()

if(SHARDMESH_HAS_MPI)
  target_sources(shardmesh PRIVATE mpi/mpi_api.cc mpi/mpi_store.cc mpi/mpi_link.cc)
  target_include_directories(shardmesh SYSTEM PRIVATE ${SHARDMESH_MPI_INCLUDE_DIR})
else()
  target_sources(shardmesh PRIVATE mpi/no_mpi.cc)
endif()
