// The input is a mesh's text.

#include "shardmesh/tests/fuzz/round_trip.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace shardmesh;  // NOLINT(google-build-using-namespace)
  fuzz::check_reader([&] { return Mesh::parse(fuzz::as_text(data, size)); });
  return 0;
}
