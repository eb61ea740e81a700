# Instruments the project's C++ for SHARDMESH_SANITIZE, at the least cost in build time.

if(SHARDMESH_SANITIZE STREQUAL "address")
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
elseif(SHARDMESH_SANITIZE STREQUAL "thread")
  set(sanitizers -fsanitize=thread)
else()
  message(FATAL_ERROR "SHARDMESH_SANITIZE is '${SHARDMESH_SANITIZE}'; use address or thread")
endif()
target_compile_options(shardmesh PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers}>")
target_link_options(shardmesh PUBLIC ${sanitizers})

# This halves Clang's work, and does nothing for GCC's.
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  set(headers algorithm array atomic chrono filesystem functional future map memory mutex numeric
              optional random set span string unordered_map vector fmt/format.h)
  list(TRANSFORM headers REPLACE ".+" "<\\0>")
  target_precompile_headers(shardmesh PRIVATE ${headers})
  if(TARGET shardmesh_tests)
    target_precompile_headers(shardmesh_tests PRIVATE ${headers} <gtest/gtest.h>)
  endif()
endif()
