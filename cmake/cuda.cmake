# Enables CUDA, and chooses the GPU architectures unless the caller has.

enable_language(CUDA)
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake before 3.25.2 does not know the flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

# The kernels need sm_80, so this also drops nvcc's default. A parent project keeps its own list.
set(architectures ${CMAKE_CUDA_ARCHITECTURES})
list(FILTER architectures EXCLUDE REGEX "^[3-7][0-9](-real|-virtual)?$")

if(NOT "${architectures}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
elseif(SHARDMESH_TESTS)
  # Each architecture takes a minute to compile, so developers get only this machine's.
  set(CMAKE_CUDA_ARCHITECTURES 90-real)
  if(CMAKE_CUDA_ARCHITECTURES_NATIVE MATCHES "^[189]")
    set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
  endif()
elseif(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  # Machine code runs on every card of its major version, and the last one's PTX on all later cards.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100)
else()
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
