# libshardmesh.so, from the static library's objects. Its users need none of its dependencies.

add_library(shardmesh_shared SHARED $<TARGET_OBJECTS:shardmesh>)
add_library(shardmesh::shared ALIAS shardmesh_shared)
set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
set_target_properties(shardmesh_shared PROPERTIES
  OUTPUT_NAME shardmesh EXPORT_NAME shared LINKER_LANGUAGE CXX LINK_DEPENDS ${exports}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)
target_compile_features(shardmesh_shared INTERFACE cxx_std_20)
target_include_directories(shardmesh_shared INTERFACE ${public_includes})
get_target_property(libraries shardmesh LINK_LIBRARIES)
list(FILTER libraries EXCLUDE REGEX "^::@")  # CMake's marks for the folder that added a library.
target_link_libraries(shardmesh_shared PRIVATE "$<BUILD_INTERFACE:${libraries}>")
target_link_options(shardmesh_shared PRIVATE
  LINKER:--version-script=${exports},-Bsymbolic-functions,--no-undefined,--hash-style=gnu)

# Two versions of protobuf give their symbols the same names, so one process cannot hold both. A
# static protobuf is hidden inside the library. Distributions' archives cannot go into a shared
# library, so we ship a copy of their shared one under another name and in another namespace.
#
# The new names are as long as the old. "gpNgle" also has the GNU hash of "google" (33 * 'p' + 'N' is
# 33 * 'o' + 'o'), so the dynamic linker's tables stay valid and nothing else needs to change.
get_target_property(protobuf protobuf::libprotobuf-lite LOCATION)
if(NOT protobuf MATCHES "[.]a$")
  execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${protobuf} OUTPUT_VARIABLE headers
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "SONAME +libprotobuf-lite([^\n]+)" soname "${headers}")
  set(private_protobuf ${PROJECT_BINARY_DIR}/libshardmesh-dep${CMAKE_MATCH_1})
  set(rename env LC_ALL=C sed -i -e s/6google8protobuf/6gpNgle8protobuf/g
                                 -e s/libprotobuf-lite/libshardmesh-dep/g)
  add_custom_command(TARGET shardmesh_shared POST_BUILD BYPRODUCTS ${private_protobuf}
    COMMAND ${CMAKE_COMMAND} -E copy ${protobuf} ${private_protobuf}
    COMMAND ${rename} ${private_protobuf} $<TARGET_FILE:shardmesh_shared> VERBATIM)
endif()
