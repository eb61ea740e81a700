target_link_libraries(shardmesh PRIVATE OpenSSL::Crypto ZLIB::ZLIB)

shardmesh_add_folders(call map package)
if(SHARDMESH_HAS_CUDA)
  target_sources(shardmesh PRIVATE call/cuda/cuda_driver.cc call/cuda/driver_api.cc)
else()
  target_sources(shardmesh PRIVATE call/cuda/no_cuda.cc)
endif()

# XLA's FFI is a set of headers, which jaxlib ships.
if(Python_EXECUTABLE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_path(SHARDMESH_XLA_INCLUDE_DIR xla/ffi/api/ffi.h HINTS ${jaxlib} PATH_SUFFIXES include
          DOC "The folder that jax.ffi.include_dir() names")
target_sources(shardmesh PRIVATE call/xla/legacy.cc)
if(SHARDMESH_XLA_INCLUDE_DIR)
  target_sources(shardmesh PRIVATE call/xla/ffi.cc)
  set_source_files_properties(call/xla/ffi.cc TARGET_DIRECTORY shardmesh PROPERTIES
    COMPILE_OPTIONS "-isystem;${SHARDMESH_XLA_INCLUDE_DIR}")
else()
  target_sources(shardmesh PRIVATE call/xla/no_ffi.cc)
endif()

# The shipped packages, and the header that all packages may use, are part of the library.
file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/package/builtin
     package/builtin/*.cu package/builtin/*.cuh package/builtin/*.json)
set(EMBEDDED_FILES "")
foreach(file IN LISTS files)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS package/builtin/${file})
  file(READ package/builtin/${file} text)
  string(APPEND EMBEDDED_FILES "{\"${file}\", R\"embedded(${text})embedded\"},\n")
endforeach()
configure_file(package/embedded.cc.in ${PROJECT_BINARY_DIR}/generated/embedded.cc @ONLY)
target_sources(shardmesh PRIVATE ${PROJECT_BINARY_DIR}/generated/embedded.cc)
