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
