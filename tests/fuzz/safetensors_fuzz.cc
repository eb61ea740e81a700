// The input is a whole safetensors file.

#include "shardmesh/checkpoint/safetensors.h"
#include "shardmesh/core/error.h"
#include "shardmesh/tests/fuzz/fuzz.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace shardmesh;              // NOLINT(google-build-using-namespace)
  using namespace shardmesh::checkpoint;  // NOLINT(google-build-using-namespace)
  const std::string_view file = fuzz::as_text(data, size);
  Header header;
  std::int64_t data_bytes = 0;
  try {
    const std::int64_t start = data_offset(file.substr(0, 64), std::ssize(file));
    data_bytes = std::ssize(file) - start;
    header = parse_header(file.substr(kLengthBytes, start - kLengthBytes), data_bytes);
  } catch (const InvalidArgument&) {
    return 0;
  }
  std::int64_t end = 0;
  bool all_known = true;
  for (const Header::Entry& entry : header.entries) {
    fuzz::require(entry.bytes.start == end, "each tensor starts where the last one ends");
    end += entry.foreign ? entry.bytes.size() : num_elements(entry.shape) * size_of(entry.dtype);
    all_known = all_known && !entry.foreign;
  }
  fuzz::require(end == data_bytes, "the tensors fill the file");
  if (!all_known) return 0;  // Such a tensor is listed, but never read or written.
  const Header again = parse_header(write_header(header).substr(kLengthBytes), data_bytes);
  fuzz::require(again.entries.size() == header.entries.size(), "a header can be written back");
  return 0;
}
