shardmesh_require(libssl-dev OpenSSL COMPONENTS Crypto)
shardmesh_require(zlib1g-dev ZLIB)
target_link_libraries(shardmesh PRIVATE OpenSSL::Crypto ZLIB::ZLIB)

if(SHARDMESH_HAS_CUDA)
  target_sources(shardmesh PRIVATE cuda/cuda_driver.cc cuda/driver_api.cc)
else()
  target_sources(shardmesh PRIVATE cuda/no_cuda.cc)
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
target_sources(shardmesh PRIVATE xla/legacy.cc)
if(SHARDMESH_XLA_INCLUDE_DIR)
  target_sources(shardmesh PRIVATE xla/ffi.cc)
  set_source_files_properties(xla/ffi.cc TARGET_DIRECTORY shardmesh PROPERTIES
    COMPILE_OPTIONS "-isystem;${SHARDMESH_XLA_INCLUDE_DIR}")
else()
  target_sources(shardmesh PRIVATE xla/no_ffi.cc)
endif()

# The shipped packages, and the header that all packages may use, are part of the library.
file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/packages
     packages/*.cu packages/*.cuh packages/*.json)
set(EMBEDDED_FILES "")
foreach(file IN LISTS files)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS packages/${file})
  file(READ packages/${file} text)
  string(APPEND EMBEDDED_FILES "{\"${file}\", R\"embedded(${text})embedded\"},\n")
endforeach()
configure_file(embedded.cc.in ${PROJECT_BINARY_DIR}/generated/embedded.cc @ONLY)
target_sources(shardmesh PRIVATE ${PROJECT_BINARY_DIR}/generated/embedded.cc)
