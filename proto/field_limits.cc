#include "shardmesh/proto/field_limits.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/proto/fields.h"
#include "shardmesh/proto/layout.pb.h"

namespace shardmesh {
namespace {

/// One repeated field, over all the parts of a message that the parser would merge.
struct Tally {
  std::string_view noun;
  std::int64_t limit;
  std::int64_t count = 0;

  void add(std::int64_t more = 1) {
    count += more;
    if (count > limit) fail("the proto has more than the limit of {} {}; use fewer", limit, noun);
  }
  void add_packed(std::string_view varints) {
    add(std::count_if(varints.begin(), varints.end(), [](unsigned char c) { return c < 0x80; }));
  }
};

class FieldTallies {
 public:
  void count_mesh(std::string_view bytes) {
    using proto::MeshProto;
    for_each_field(bytes, [&](int number, std::string_view payload) {
      if (number == MeshProto::kMeshDimensionsFieldNumber) axes_.add();
      if (number == MeshProto::kGlobalDeviceIdsFieldNumber) global_ids_.add_packed(payload);
      if (number == MeshProto::kLocalDeviceIdsFieldNumber) local_ids_.add_packed(payload);
      if (number == MeshProto::kGlobalDevicesFieldNumber) global_devices_.add();
      if (number == MeshProto::kLocalDevicesFieldNumber) local_devices_.add();
    });
  }

  void count_layout(std::string_view bytes) {
    using proto::LayoutProto;
    for_each_field(bytes, [&](int number, std::string_view payload) {
      if (number == LayoutProto::kShardingSpecsFieldNumber) dims_.add();
      if (number == LayoutProto::kMeshConfigFieldNumber) count_mesh(payload);
      if (number == LayoutProto::kSplitsFieldNumber) count_split(payload);
      if (number == LayoutProto::kPartialAxesFieldNumber) uses_.add();
    });
  }

 private:
  void count_split(std::string_view bytes) {
    using proto::SplitProto;
    dims_.add();
    Tally segments{"segments", limits::kSegments};
    Tally blocks{"blocks", limits::kSegments};
    Tally ranges{"numbers in ranges", limits::kDevices + 2 * limits::kSegments};
    for_each_field(bytes, [&](int number, std::string_view payload) {
      if (number == SplitProto::kAxesFieldNumber) uses_.add();
      if (number == SplitProto::kSizesFieldNumber) sizes_.add_packed(payload);
      if (number == SplitProto::kSegmentsFieldNumber) segments.add_packed(payload);
      if (number == SplitProto::kBlocksFieldNumber) blocks.add_packed(payload);
      if (number == SplitProto::kRangesFieldNumber) ranges.add_packed(payload);
    });
  }

  Tally axes_{"mesh axes", limits::kMeshAxes};
  Tally global_ids_{"global ids", limits::kDevices};
  Tally local_ids_{"local ids", limits::kDevices};
  Tally global_devices_{"global devices", limits::kDevices};
  Tally local_devices_{"local devices", limits::kDevices};
  Tally dims_{"dimensions", limits::kTensorRank};
  // Each dimension may add one beyond the limit on the product.
  Tally uses_{"uses of axes", limits::kMeshAxes + limits::kTensorRank};
  Tally sizes_{"sizes", limits::kDevices + limits::kTensorRank};
};

void check(std::string_view what, std::string_view bytes,
           void (FieldTallies::*count)(std::string_view)) {
  if (std::ssize(bytes) > limits::kTextBytes) {
    fail("{}: the proto is longer than the limit of {}; check what was passed", what,
         format_bytes(limits::kTextBytes));
  }
  try {
    (FieldTallies().*count)(bytes);
  } catch (const InvalidArgument& error) {
    fail("{}: {}", what, error.what());
  }
}

}  // namespace

void check_mesh_proto_limits(std::string_view bytes) {
  check("Mesh", bytes, &FieldTallies::count_mesh);
}

void check_layout_proto_limits(std::string_view bytes) {
  check("Layout", bytes, &FieldTallies::count_layout);
}

}  // namespace shardmesh
