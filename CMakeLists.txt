cmake_minimum_required(VERSION 3.25)
project(shardmesh VERSION 0.1.0 LANGUAGES CXX)

option(SHARDMESH_PYTHON "Build the Python module" OFF)
option(SHARDMESH_TESTS "Build the C++ tests, examples and benchmarks" OFF)
option(SHARDMESH_FUZZ "With the tests, build the libFuzzer targets; needs Clang" OFF)
option(SHARDMESH_WERROR "Treat warnings as errors" OFF)
set(SHARDMESH_CUDA AUTO CACHE STRING "Build the CUDA and NCCL back ends: ON, OFF or AUTO")
set(SHARDMESH_MPI AUTO CACHE STRING "Build the Open MPI transport: ON, OFF or AUTO")

include(GNUInstallDirs)
include(cmake/settings.cmake)
include(cmake/dependencies.cmake)
include(cmake/modules.cmake)

if(SHARDMESH_FUZZ)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=fuzzer-no-link,address,undefined;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(shardmesh STATIC)
add_library(shardmesh::shardmesh ALIAS shardmesh)
target_compile_features(shardmesh PUBLIC cxx_std_20)
target_compile_definitions(shardmesh PRIVATE SHARDMESH_VERSION="${PROJECT_VERSION}")
target_include_directories(shardmesh PUBLIC
  $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(shardmesh
  PRIVATE fmt::fmt protobuf::libprotobuf-lite Threads::Threads ${CMAKE_DL_LIBS})

# A module includes only those before it.
shardmesh_add_module(core)
shardmesh_add_module(mesh)
shardmesh_add_module(layout)
shardmesh_add_module(proto)
shardmesh_add_module(notation)
shardmesh_add_module(plan)
shardmesh_add_module(picture)
shardmesh_add_module(runtime)
shardmesh_add_module(generate)
shardmesh_add_module(collectives)
shardmesh_add_module(device)
shardmesh_add_module(checkpoint)
shardmesh_add_module(sparse)
shardmesh_add_module(compat)
shardmesh_add_module(kernels)

add_subdirectory(cli)
if(SHARDMESH_PYTHON)
  add_subdirectory(pybind)
endif()
if(SHARDMESH_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
