# These run once for each peer, and their small functions gain from being inlined.
set_source_files_properties(cells.cc lowering.cc routes.cc TARGET_DIRECTORY shardmesh PROPERTIES
  COMPILE_OPTIONS "$<$<NOT:$<CONFIG:Debug>>:-O3>")
