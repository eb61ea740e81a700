#include "shardmesh/proto/fields.h"

#include <google/protobuf/io/coded_stream.h>

namespace shardmesh {

void for_each_field(std::string_view message,
                    const std::function<void(int, std::string_view)>& visit) {
  enum WireType : std::uint8_t { kVarint = 0, kFixed64 = 1, kSized = 2, kFixed32 = 5 };
  google::protobuf::io::CodedInputStream in(reinterpret_cast<const std::uint8_t*>(message.data()),
                                            static_cast<int>(message.size()));
  while (const std::uint32_t tag = in.ReadTag()) {
    const std::uint32_t type = tag & 7U;
    std::uint64_t value = 0;
    if ((type == kVarint || type == kSized) && !in.ReadVarint64(&value)) return;
    const std::string_view bytes =
        type == kSized ? message.substr(in.CurrentPosition(), value) : std::string_view("\0", 1);
    in.Skip(type == kSized     ? static_cast<int>(bytes.size())
            : type == kFixed64 ? 8
            : type == kFixed32 ? 4
                               : 0);
    visit(static_cast<int>(tag >> 3U), bytes);
  }
}

}  // namespace shardmesh
