# Finds the dependencies, and sets SHARDMESH_HAS_CUDA and SHARDMESH_HAS_MPI.

# find_package, but a failure says which of Debian's packages to install.
macro(shardmesh_require debian_packages name)
  find_package(${name} ${ARGN})
  if(NOT ${name}_FOUND)
    message(FATAL_ERROR "shardmesh needs ${name}. On Debian or Ubuntu: apt-get install "
                        "${debian_packages}\ndocs/installing.md lists all that the build needs.")
  endif()
endmacro()

find_package(Threads REQUIRED)
shardmesh_require(libfmt-dev fmt 9)
shardmesh_require("libprotobuf-dev protobuf-compiler" Protobuf 3.21)
shardmesh_require(libssl-dev OpenSSL COMPONENTS Crypto)
shardmesh_require(zlib1g-dev ZLIB)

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
    include(${CMAKE_CURRENT_LIST_DIR}/cuda.cmake)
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

if(SHARDMESH_HAS_CUDA)
  message(STATUS "shardmesh: GPU code for ${CMAKE_CUDA_ARCHITECTURES}")
endif()
message(STATUS "shardmesh: CUDA and NCCL ${SHARDMESH_HAS_CUDA}, MPI ${SHARDMESH_HAS_MPI}")
