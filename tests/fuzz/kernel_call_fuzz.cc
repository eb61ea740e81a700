// The input is a serialised kernel call, plain or compressed.

#include <array>

#include "shardmesh/core/error.h"
#include "shardmesh/kernels/call/checks.h"
#include "shardmesh/kernels/call_proto.h"
#include "shardmesh/tests/fuzz/fuzz.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace shardmesh;           // NOLINT(google-build-using-namespace)
  using namespace shardmesh::kernels;  // NOLINT(google-build-using-namespace)
  const std::string_view input = fuzz::as_text(data, size);
  std::optional<NamedCall> read;
  try {
    read = input.starts_with('\x78') ? from_opaque(input) : from_proto(input);
  } catch (const InvalidArgument&) {
    return 0;
  }
  const std::string bytes = to_proto(read->call, read->name, read->metadata);
  const NamedCall again = from_proto(bytes);
  fuzz::require(to_proto(again.call, again.name, again.metadata) == bytes, "a call reads back");

  constexpr std::array<BufferRef, 3> kBuffers = {{{nullptr, 1 << 20}, {nullptr, 0}, {}}};
  try {
    std::visit([&](const auto& call) { check_call(call, kBuffers); }, read->call);
    for_each_candidate(read->call, [](const KernelCall& call) {
      for (const Parameter& parameter : call.parameters) {
        const auto* tma = std::get_if<TmaParameter>(&parameter);
        if (tma != nullptr && !call.has_empty_grid()) tiled_view(*tma, nullptr);
      }
      check_cubin(call.kernel.code);
    });
  } catch (const InvalidArgument&) {
    return 0;
  }
  return 0;
}
