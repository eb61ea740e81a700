// The input is a rules file.

#include "shardmesh/core/error.h"
#include "shardmesh/notation/rules.h"
#include "shardmesh/tests/fuzz/fuzz.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace shardmesh;  // NOLINT(google-build-using-namespace)
  static const Mesh mesh = Mesh::parse("dp=2,tp=2");
  const std::map<std::string, Dims> shapes = {
      {"h.0.qkv", {4, 8}}, {"h.0.bias", {8}}, {"conv\xc3\xa9", {5, 3, 2}}, {"", {}}};
  std::map<std::string, Layout> layouts;
  try {
    layouts = Rules::parse(fuzz::as_text(data, size), mesh).apply("fuzz", shapes);
  } catch (const InvalidArgument&) {
    return 0;
  }
  for (const auto& [name, layout] : layouts) {
    fuzz::require(layout.mesh() == mesh, "layouts are on the given mesh");
    fuzz::require(layout.rank() == std::ssize(shapes.at(name)), "a layout has its tensor's rank");
  }
  return 0;
}
