# Makes a top-level folder's headers includable as "shardmesh/<module>/...".
function(shardmesh_link_headers module)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/shardmesh)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${module} ${PROJECT_BINARY_DIR}/include/shardmesh/${module}
       SYMBOLIC)
endfunction()

# Adds all the sources of some folders to the library.
function(shardmesh_add_folders)
  list(TRANSFORM ARGN APPEND /*.cc OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  target_sources(shardmesh PRIVATE ${sources})
endfunction()

# Adds a top-level folder's sources, and the code for its .proto files, to the library.
# The folder's own CMakeLists.txt adds its subfolders, and chooses among its back ends.
function(shardmesh_add_module module)
  set(folder ${PROJECT_SOURCE_DIR}/${module})
  shardmesh_link_headers(${module})
  shardmesh_add_folders(${folder})

  set(generated ${PROJECT_BINARY_DIR}/generated)
  file(GLOB protos CONFIGURE_DEPENDS ${folder}/*.proto)
  foreach(proto IN LISTS protos)
    get_filename_component(stem ${proto} NAME_WE)
    set(output ${generated}/shardmesh/${module}/${stem})
    file(MAKE_DIRECTORY ${generated})
    add_custom_command(
      OUTPUT ${output}.pb.cc ${output}.pb.h ${output}_pb2.py ${output}_pb2.pyi
      COMMAND protobuf::protoc -I${PROJECT_BINARY_DIR}/include --cpp_out=${generated}
              --python_out=${generated} --pyi_out=${generated} shardmesh/${module}/${stem}.proto
      DEPENDS ${proto})
    target_sources(shardmesh PRIVATE ${output}.pb.cc ${output}.pb.h)
    target_include_directories(shardmesh SYSTEM PRIVATE ${generated})
  endforeach()

  if(EXISTS ${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endfunction()

# Compiles the sources of each of a target's folders as one file, so that the headers and templates
# which they share are compiled once. CMake leaves out the files that have options of their own.
function(shardmesh_unite target)
  if(NOT SHARDMESH_UNITY)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "[.]cc$")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(IS_PREFIX PROJECT_BINARY_DIR ${folder} is_generated)
    if(is_generated)
      set(group generated)
    else()
      cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
      string(MAKE_C_IDENTIFIER ${folder} group)
    endif()
    set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
