# A project of its own, which uses an installed shardmesh or, with SHARDMESH_SOURCE, a checkout.
cmake_minimum_required(VERSION 3.25)
project(shardmesh_examples LANGUAGES CXX)

if(SHARDMESH_SOURCE)
  add_subdirectory(${SHARDMESH_SOURCE} shardmesh)
else()
  find_package(shardmesh 0.1 REQUIRED)
endif()

add_executable(reshard reshard.cc)
target_link_libraries(reshard PRIVATE shardmesh::shardmesh)

if(SHARDMESH_HAS_CUDA)
  add_subdirectory(train_step)
endif()
