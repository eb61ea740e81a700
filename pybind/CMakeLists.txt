find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT pybind11_DIR)
  execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
                  OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_package(pybind11 3 CONFIG REQUIRED)
shardmesh_link_headers(pybind)

file(GLOB sources CONFIGURE_DEPENDS *.cc kernels/*.cc)
pybind11_add_module(_core NO_EXTRAS ${sources})
shardmesh_unite(_core)
# Binding code is mostly templates that run once; this halves its build time.
target_compile_options(_core PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
target_link_libraries(_core PRIVATE shardmesh fmt::fmt)
# Nothing else is exported, so our CUDA runtime cannot clash with a framework's.
target_link_options(_core PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# <build>/python can go on PYTHONPATH as it is.
set(package ${PROJECT_BINARY_DIR}/python/shardmesh)
set(messages ${PROJECT_BINARY_DIR}/generated/shardmesh/proto)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/shardmesh
     shardmesh/*.py shardmesh/*.pyi shardmesh/py.typed)
foreach(file IN LISTS files)
  get_filename_component(folder ${package}/${file} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/shardmesh/${file} ${package}/${file} SYMBOLIC)
endforeach()
foreach(file layout_pb2.py layout_pb2.pyi)
  file(CREATE_LINK ${messages}/${file} ${package}/proto/${file} SYMBOLIC)
endforeach()

configure_file(${PROJECT_SOURCE_DIR}/cli/launcher.sh.in launcher/shardmesh @ONLY)
if(SKBUILD)
  install(TARGETS _core DESTINATION shardmesh COMPONENT python)
  install(FILES ${messages}/layout_pb2.py ${messages}/layout_pb2.pyi DESTINATION shardmesh/proto
          COMPONENT python)
  if(SHARDMESH_CLI)
    install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/launcher/shardmesh
            DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
  endif()
endif()
