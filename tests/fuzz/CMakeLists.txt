# Each NAME_fuzz.cc is a libFuzzer target. With -DSHARDMESH_FUZZ=ON, which needs Clang, it is built
# as fuzz_NAME; give that a scratch folder and then corpus/NAME. In any other build it is linked to
# a main function that replays corpus/NAME as a test.

file(GLOB sources CONFIGURE_DEPENDS *_fuzz.cc)
if(NOT SHARDMESH_FUZZ)
  add_library(fuzz_replay OBJECT replay.cc)
  target_link_libraries(fuzz_replay PRIVATE shardmesh)
endif()
foreach(source IN LISTS sources)
  string(REGEX REPLACE ".*/(.*)_fuzz.cc" "\\1" name ${source})
  add_executable(fuzz_${name} ${source})
  target_link_libraries(fuzz_${name} PRIVATE shardmesh fmt::fmt)
  if(SHARDMESH_FUZZ)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    target_compile_options(fuzz_${name} PRIVATE -O0)
    target_link_libraries(fuzz_${name} PRIVATE fuzz_replay)
    add_test(NAME fuzz_${name} COMMAND fuzz_${name} ${CMAKE_CURRENT_SOURCE_DIR}/corpus/${name})
  endif()
endforeach()
