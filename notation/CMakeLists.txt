find_package(nlohmann_json 3.11 REQUIRED)
# Only headers are used, so programs that link the library need no JSON package.
get_target_property(json_headers nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
target_include_directories(shardmesh SYSTEM PRIVATE ${json_headers})
