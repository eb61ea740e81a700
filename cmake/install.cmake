# Installs the library, its public headers, and the package that find_package(shardmesh) reads.

include(CMakePackageConfigHelpers)

# What a program may include. The headers that these include are installed with them.
set(entry_headers
  checkpoint/checkpoint.h
  collectives/library_info.h
  compat/dtensor_device.h
  core/batch_error.h
  core/limits.h
  core/version.h
  device/dlpack.h
  device/shardmesh.h
  kernels/call_proto.h
  kernels/launch.h
  kernels/map_shards.h
  kernels/package.h
  kernels/sharded_call.h
  kernels/xla.h
  notation/notation.h
  picture/picture.h
  proto/convert.h
  sparse/sparse.h
  sync/sync.h)
configure_file(cmake/install_headers.cmake.in install_headers.cmake @ONLY)
install(SCRIPT ${PROJECT_BINARY_DIR}/install_headers.cmake)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shardmesh)
install(TARGETS shardmesh EXPORT shardmesh-targets)
install(EXPORT shardmesh-targets NAMESPACE shardmesh:: DESTINATION ${package_dir})
if(SHARDMESH_SHARED)
  install(TARGETS shardmesh_shared EXPORT shardmesh-shared-targets)
  install(EXPORT shardmesh-shared-targets NAMESPACE shardmesh:: DESTINATION ${package_dir})
  install(FILES ${private_protobuf} TYPE LIB)
endif()
configure_package_config_file(cmake/shardmesh-config.cmake.in shardmesh-config.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(shardmesh-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/shardmesh-config.cmake
              ${PROJECT_BINARY_DIR}/shardmesh-config-version.cmake DESTINATION ${package_dir})
install(FILES LICENSE TYPE DOC)
