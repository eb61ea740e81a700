find_package(GTest REQUIRED)
find_package(nlohmann_json REQUIRED)
shardmesh_link_headers(tests)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cc support/*.cc)
add_executable(shardmesh_tests ${sources})
shardmesh_unite(shardmesh_tests)
target_compile_definitions(shardmesh_tests PRIVATE
  SHARDMESH_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
# Test code is short-lived, and optimising GoogleTest's macros is slow.
target_compile_options(shardmesh_tests PRIVATE -O0)
target_link_libraries(shardmesh_tests PRIVATE
  shardmesh fmt::fmt protobuf::libprotobuf-lite GTest::gtest_main nlohmann_json::nlohmann_json)
target_include_directories(shardmesh_tests SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)
add_test(NAME shardmesh_tests COMMAND shardmesh_tests --gtest_brief=1)
add_subdirectory(fuzz)
