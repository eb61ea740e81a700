shardmesh_require(libcli11-dev CLI11 2.1)
shardmesh_link_headers(cli)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(shardmesh_cli ${sources})
shardmesh_unite(shardmesh_cli)
set_target_properties(shardmesh_cli PROPERTIES
  OUTPUT_NAME shardmesh RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_link_libraries(shardmesh_cli PRIVATE shardmesh fmt::fmt CLI11::CLI11 Threads::Threads)
# Optimising the argument parser triples its build time and gains nothing.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)

if(SKBUILD)
  # pybind/CMakeLists.txt adds a launcher. auditwheel would replace a program among the scripts by
  # one of its own, which finds it only in the interpreter's own site-packages.
  install(TARGETS shardmesh_cli DESTINATION shardmesh/bin COMPONENT python)
else()
  install(TARGETS shardmesh_cli)
endif()
