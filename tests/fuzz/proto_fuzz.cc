// The input is a serialized MeshProto or LayoutProto.

#include "shardmesh/tests/fuzz/round_trip.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace shardmesh;  // NOLINT(google-build-using-namespace)
  fuzz::check_reader([&] { return mesh_from_proto(fuzz::as_text(data, size)); });
  fuzz::check_reader([&] { return layout_from_proto(fuzz::as_text(data, size)); });
  return 0;
}
