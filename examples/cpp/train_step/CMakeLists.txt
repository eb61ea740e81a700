find_package(CUDAToolkit REQUIRED)
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
enable_language(CUDA)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_ROOT
          PATH_SUFFIXES include REQUIRED)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${CUDAToolkit_LIBRARY_DIR} ENV NCCL_ROOT
             PATH_SUFFIXES lib REQUIRED)

# The host program's own parts, which know nothing of shardmesh.
add_library(framework STATIC framework.cc model.cu)
target_compile_features(framework PUBLIC cxx_std_17)
target_include_directories(framework SYSTEM PUBLIC ${NCCL_INCLUDE_DIR})
target_link_libraries(framework PUBLIC CUDA::cudart_static ${NCCL_LIBRARY})

add_executable(train_step main.cc)
target_link_libraries(train_step PRIVATE framework shardmesh::shardmesh)
