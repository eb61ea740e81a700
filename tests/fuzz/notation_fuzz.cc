// The input is a mesh or a layout in any notation, as it might be pasted.

#include "shardmesh/notation/notation.h"

#include "shardmesh/tests/fuzz/round_trip.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace shardmesh;  // NOLINT(google-build-using-namespace)
  static const Mesh mesh = Mesh::parse("x=2,y=4");
  const std::string_view text = fuzz::as_text(data, size);
  fuzz::check_reader([&] { return read_mesh(text); });
  for (const NotationContext& context :
       {NotationContext{.rank = 2}, NotationContext{.mesh = mesh, .shape = Dims{24, 10}}}) {
    const auto layout = fuzz::check_reader([&] { return read_layout(text, context); });
    if (!layout || layout->mesh().size() > fuzz::kFewDevices) continue;
    for (const Notation notation :
         {Notation::kJson, Notation::kTorch, Notation::kJax, Notation::kHlo, Notation::kShardy}) {
      std::string written;
      try {
        written = write_layout(*layout, notation, context);
      } catch (const InvalidArgument&) {
        continue;
      }
      // This must not be refused.
      read_layout(written,
                  {.mesh = layout->mesh(), .shape = context.shape, .rank = layout->rank()});
    }
  }
  return 0;
}
