# A framework that has a protobuf of its own, and links shardmesh beside it.
cmake_minimum_required(VERSION 3.25)
project(framework LANGUAGES CXX)

find_package(Protobuf CONFIG REQUIRED)
find_package(shardmesh 0.1 REQUIRED COMPONENTS shared)

add_executable(framework main.cc)
target_link_libraries(framework PRIVATE protobuf::libprotobuf shardmesh::shared)
