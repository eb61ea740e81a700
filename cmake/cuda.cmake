# Enables CUDA, and chooses the GPU architectures unless the caller has.

set(choose_architectures OFF)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(choose_architectures ON)
    set(CMAKE_CUDA_ARCHITECTURES 90-real)  # Set now, or CMake would cache nvcc's default.
  endif()
endif()

enable_language(CUDA)
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake before 3.25.2 does not know the flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

# Each architecture takes a minute to compile, so developers get only this machine's.
if(choose_architectures AND SHARDMESH_TESTS)
  if(CMAKE_CUDA_ARCHITECTURES_NATIVE MATCHES "^[0-9]")
    set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
  endif()
elseif(choose_architectures)
  # Machine code runs on every card of its major version, and the last one's PTX on all later cards.
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
endif()
