// The input is the plain values of a saved folder.

#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/state/filler.h"
#include "shardmesh/checkpoint/state/values.h"
#include "shardmesh/tests/fuzz/fuzz.h"

namespace shardmesh::checkpoint {
namespace {

void check_values(std::string_view bytes) {
  const Catalog catalog{.values = decode_values(bytes)};
  const std::string written = encode_values(catalog.values);
  fuzz::require(encode_values(decode_values(written)) == written, "they can be written back");
  for (const StoredValue& value : catalog.values) {
    const std::string top = value.name.substr(0, value.name.find('.'));
    for (const State& given : {State(), State(State::Dict())}) {
      State state = State::Dict{{top, given}};
      Filler filler(catalog, 0, 1);
      filler.fill(state);
      fuzz::require(state.get<State::Dict>().size() == 1, "the root gains no key");
    }
    const std::string encoded = encode_value(decode_value(value.encoded));
    fuzz::require(encode_value(decode_value(encoded)) == encoded, "a value can be written back");
  }
}

}  // namespace
}  // namespace shardmesh::checkpoint

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    shardmesh::checkpoint::check_values(shardmesh::fuzz::as_text(data, size));
  } catch (const shardmesh::InvalidArgument&) {
    return 0;
  } catch (const shardmesh::CheckpointError&) {
    return 0;
  }
  return 0;
}
