add_executable(planning_benchmark planning.cc)
target_link_libraries(planning_benchmark PRIVATE shardmesh fmt::fmt)
set_target_properties(planning_benchmark PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
