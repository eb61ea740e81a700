# Finds the dependencies, and sets SHARDMESH_HAS_CUDA and SHARDMESH_HAS_MPI.

find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(Protobuf 3.21 REQUIRED)

# NCCL and MPI are loaded on first use, so only their headers are needed.
set(SHARDMESH_HAS_CUDA OFF)
if(SHARDMESH_CUDA)
  include(CheckLanguage)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    find_program(CMAKE_CUDA_COMPILER nvcc PATHS /usr/local/cuda/bin)
  endif()
  if(NOT CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX})
    check_language(CUDA)
  endif()
  if(CMAKE_CUDA_COMPILER)
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      # Machine code for Hopper, and PTX that the driver compiles for Ampere and all later cards.
      set(CMAKE_CUDA_ARCHITECTURES 90-real 80-virtual)
    endif()
    enable_language(CUDA)
    if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake before 3.25.2 does not know the flag.
      set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
      set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
    endif()
    find_package(CUDAToolkit 12 REQUIRED)
    find_path(SHARDMESH_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_ROOT
              PATH_SUFFIXES include)
    if(SHARDMESH_NCCL_INCLUDE_DIR)
      set(SHARDMESH_HAS_CUDA ON)
    endif()
  endif()
  if(NOT SHARDMESH_HAS_CUDA AND NOT SHARDMESH_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "SHARDMESH_CUDA is on, but nvcc or nccl.h was not found")
  endif()
endif()

set(SHARDMESH_HAS_MPI OFF)
if(SHARDMESH_MPI)
  find_path(SHARDMESH_MPI_INCLUDE_DIR mpi_portable_platform.h ENV MPI_HOME
            PATHS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/openmpi /opt/hpcx/ompi /usr/local/mpi
            PATH_SUFFIXES include include/openmpi openmpi)
  if(SHARDMESH_MPI_INCLUDE_DIR)
    set(SHARDMESH_HAS_MPI ON)
  elseif(NOT SHARDMESH_MPI STREQUAL "AUTO")
    message(FATAL_ERROR "SHARDMESH_MPI is on, but Open MPI's headers were not found")
  endif()
endif()

message(STATUS "shardmesh: CUDA and NCCL ${SHARDMESH_HAS_CUDA}, MPI ${SHARDMESH_HAS_MPI}")
