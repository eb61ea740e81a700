// Uses its own protobuf and shardmesh's in turn, and has each read what the other wrote.

#include <google/protobuf/stubs/common.h>
#include <google/protobuf/unknown_field_set.h>
#include <google/protobuf/wrappers.pb.h>

#include <iostream>

#include "shardmesh/device/shardmesh.h"
#include "shardmesh/proto/convert.h"

namespace sm = shardmesh;

static_assert(SHARDMESH_VERSION_NUMBER >= 100);

int main() {
  std::cout << "protobuf " << GOOGLE_PROTOBUF_VERSION / 1000000 << '\n';
  std::cout << "headers " << SHARDMESH_VERSION_MAJOR << '.' << SHARDMESH_VERSION_MINOR << '.'
            << SHARDMESH_VERSION_PATCH << ", library " << sm::version() << '\n';

  const sm::Layout rows = sm::Layout::parse("x=4:[x,_]");
  google::protobuf::UnknownFieldSet fields;
  google::protobuf::BytesValue envelope;
  if (!fields.ParseFromString(sm::to_proto(rows))) return 1;
  if (!fields.SerializeToString(envelope.mutable_value())) return 1;
  if (!envelope.ParseFromString(envelope.SerializeAsString())) return 1;
  std::cout << sm::layout_from_proto(envelope.value()).to_short_string() << '\n';
  try {
    sm::layout_from_proto("\xff\xff");
  } catch (const sm::InvalidArgument& error) {
    std::cout << error.what() << '\n';
  }
}
