shardmesh_require(nlohmann-json3-dev nlohmann_json 3.11)
# Only headers are used, so programs that link the library need no JSON package.
get_target_property(json_headers nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
target_include_directories(shardmesh SYSTEM PRIVATE ${json_headers})
