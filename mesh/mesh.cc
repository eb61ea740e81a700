#include "shardmesh/mesh/mesh.h"

#include <algorithm>
#include <numeric>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/mesh/device_name.h"
#include "shardmesh/mesh/mesh_text.h"

namespace shardmesh {
namespace {

/// Names go into the text form unescaped, so they must not hold its separators.
void check_name(std::string_view noun, std::string_view name, std::string_view separators) {
  const bool control =
      std::any_of(name.begin(), name.end(), [](unsigned char c) { return c <= ' ' || c == 0x7f; });
  if (control || name.find_first_of(separators) != std::string_view::npos || !is_utf8(name) ||
      std::ssize(name) > limits::kNameBytes) {
    fail(
        "Mesh: {} {} cannot be written as text; use at most {} bytes of UTF-8, with no spaces "
        "and none of '{}'",
        noun, quote(name), limits::kNameBytes, separators);
  }
}

void check_counts(const MeshFields& f, std::int64_t size) {
  if (std::ssize(f.global_device_ids) != size) {
    fail("Mesh: the axes make {} devices, but there are {} global ids; give one id for each", size,
         f.global_device_ids.size());
  }
  if (!f.global_devices.empty() && std::ssize(f.global_devices) != size) {
    fail("Mesh: {} global devices are named for {} ids; name all of them or none",
         f.global_devices.size(), size);
  }
  if (f.local_devices.size() != f.local_device_ids.size()) {
    fail("Mesh: {} local devices are named for {} local ids; name one for each",
         f.local_devices.size(), f.local_device_ids.size());
  }
  if (!f.local_devices.empty() && size % std::ssize(f.local_devices) != 0) {
    fail("Mesh: {} local devices do not divide the mesh's {}; give every process the same number",
         f.local_devices.size(), size);
  }
}

std::string common_type(const MeshFields& f) {
  std::string_view type;
  for (const auto* devices : {&f.local_devices, &f.global_devices}) {
    for (const std::string& device : *devices) {
      const DeviceName name = DeviceName::parse(device);
      if (type.empty()) type = name.type;
      if (name.type != type && !name.has_type(type)) {
        fail("Mesh: {} is not a {} device like the others; make one mesh for each type",
             quote(device), type);
      }
    }
  }
  return std::string(type);
}

std::uint64_t hash_fields(const MeshFields& f) {
  Hasher hasher;
  hasher.add_text(f.name).add_text(f.single_device).add(f.use_xla_spmd);
  for (const MeshAxis& axis : f.axes) hasher.add_text(axis.name).add(axis.size);
  hasher.add_all(f.global_device_ids).add_all(f.local_device_ids);
  // These are most of the bytes, and the standard hash reads a word at a time.
  for (const std::string& device : f.local_devices) hasher.add(std::hash<std::string>()(device));
  for (const std::string& device : f.global_devices) hasher.add(std::hash<std::string>()(device));
  return hasher.value();
}

std::string cpu_twin(std::string_view device) {
  DeviceName name = DeviceName::parse(device);
  name.type = "CPU";
  return name.to_string();
}

}  // namespace

struct Mesh::Data {
  MeshFields fields;
  std::string device_type;
  std::vector<std::int32_t> global_index;  // By position: the index into the global lists.
  std::vector<std::int32_t> local_index;   // By position: the index into the local lists, or -1.
  std::vector<std::int64_t> local_positions;
  std::uint64_t hash = 0;

  void index_positions() {
    const auto& ids = fields.global_device_ids;
    global_index.resize(ids.size());
    std::iota(global_index.begin(), global_index.end(), 0);
    if (!std::is_sorted(ids.begin(), ids.end())) {
      std::sort(global_index.begin(), global_index.end(),
                [&](std::int32_t a, std::int32_t b) { return ids[a] < ids[b]; });
    }
    std::int64_t previous = -1;
    for (const std::int32_t i : global_index) {
      if (ids[i] <= previous) {
        fail("Mesh: global id {} is {}; ids are distinct and 0 or more", ids[i],
             ids[i] < 0 ? "negative" : "listed twice");
      }
      previous = ids[i];
    }
    local_index.assign(ids.size(), -1);
    local_positions.reserve(fields.local_device_ids.size());
    const std::int64_t lowest = ids[global_index[0]];
    const bool consecutive = previous - lowest == std::ssize(ids) - 1;
    for (const std::int64_t id : fields.local_device_ids) {
      const auto found = consecutive && id >= lowest && id <= previous
                             ? global_index.begin() + (id - lowest)
                             : std::partition_point(global_index.begin(), global_index.end(),
                                                    [&](std::int32_t i) { return ids[i] < id; });
      if (found == global_index.end() || ids[*found] != id) {
        fail("Mesh: local id {} is not in the mesh; list it among the global ids", id);
      }
      const std::int64_t position = found - global_index.begin();
      if (local_index[position] >= 0) fail("Mesh: local id {} is listed twice; list it once", id);
      local_index[position] = static_cast<std::int32_t>(local_positions.size());
      local_positions.push_back(position);
    }
  }
};

Mesh::Mesh() : Mesh(MeshFields{}) {}

Mesh::Mesh(MeshFields fields) {
  auto data = std::make_shared<Data>();
  data->fields = std::move(fields);
  const MeshFields& f = data->fields;
  if (!f.single_device.empty()) {
    if (f != MeshFields{.single_device = f.single_device}) {
      fail("Mesh: the single device {} comes with axes, ids or a name; give one or the other",
           quote(f.single_device));
    }
    data->device_type = DeviceName::parse(f.single_device).type;
    data->local_positions = {0};
  } else if (f != MeshFields{}) {
    check_name("the name", f.name, "|");
    check_counts(f, checked_size(f.axes));
    data->device_type = common_type(f);
    data->index_positions();
  }
  data->hash = hash_fields(f);
  data_ = std::move(data);
}

std::int64_t Mesh::checked_size(const std::vector<MeshAxis>& axes) {
  if (std::ssize(axes) > limits::kMeshAxes) {
    fail("Mesh: {} axes are above the limit of {}; merge some", axes.size(), limits::kMeshAxes);
  }
  std::int64_t size = 1;
  for (auto axis = axes.begin(); axis != axes.end(); ++axis) {
    const std::string& name = axis->name;
    check_name("the axis name", name, "|,=");
    if (name.empty() || name == "unsharded" || name == "any" || name == "match" ||
        name == "scalar") {
      fail("Mesh: the axis name {} is reserved; choose another", quote(name));
    }
    if (std::any_of(axes.begin(), axis, [&](const MeshAxis& a) { return a.name == name; })) {
      fail("Mesh: two axes are named {}; rename one", quote(name));
    }
    if (axis->size < 1) {
      fail("Mesh: axis {} has size {}; sizes are 1 or more", quote(name), axis->size);
    }
    if (axis->size > limits::kDevices / size) {
      fail("Mesh: axis {} of size {} takes the mesh past the limit of {} devices", quote(name),
           axis->size, limits::kDevices);
    }
    size *= axis->size;
  }
  return size;
}

Mesh Mesh::local(std::vector<MeshAxis> axes, std::string_view device_type) {
  const std::int64_t size = checked_size(axes);
  std::vector<std::string> devices;
  devices.reserve(size);
  for (std::int32_t i = 0; i < size; ++i) {
    devices.push_back(DeviceName{.type = device_type, .index = i}.to_string());
  }
  return local(std::move(axes), devices);
}

Mesh Mesh::local(std::vector<MeshAxis> axes, const std::vector<std::string>& devices,
                 std::string name) {
  const std::int64_t size = checked_size(axes);
  if (std::ssize(devices) != size) {
    fail("Mesh: the axes make {} devices, but {} are named; name one for each position", size,
         devices.size());
  }
  MeshFields fields{.name = std::move(name), .axes = std::move(axes)};
  fields.global_device_ids.resize(devices.size());
  std::iota(fields.global_device_ids.begin(), fields.global_device_ids.end(), 0);
  fields.local_device_ids = fields.global_device_ids;
  fields.local_devices = devices;
  return Mesh(std::move(fields));
}

Mesh Mesh::on_single_device(std::string device) {
  DeviceName::parse(device);  // The empty name would make the empty mesh.
  return Mesh(MeshFields{.single_device = std::move(device)});
}

const MeshFields& Mesh::fields() const { return data_->fields; }
const std::string& Mesh::device_type() const { return data_->device_type; }
const std::vector<std::int64_t>& Mesh::local_positions() const { return data_->local_positions; }
std::uint64_t Mesh::hash() const { return data_->hash; }

std::vector<std::string> Mesh::dim_names() const {
  std::vector<std::string> names;
  for (const MeshAxis& axis : axes()) names.push_back(axis.name);
  return names;
}

Dims Mesh::shape() const {
  Dims sizes;
  for (const MeshAxis& axis : axes()) sizes.push_back(axis.size);
  return sizes;
}

std::optional<int> Mesh::find_axis(std::string_view axis) const {
  for (int i = 0; i < std::ssize(axes()); ++i) {
    if (axes()[i].name == axis) return i;
  }
  return std::nullopt;
}

int Mesh::axis_index(std::string_view axis) const {
  const std::optional<int> index = find_axis(axis);
  if (!index) fail("Mesh: {}", unknown_axis_message(*this, axis));
  return *index;
}

void Mesh::check_position(std::int64_t position) const {
  if (position < 0 || position >= num_positions()) {
    fail("Mesh: position {} is outside {}, which has {} devices; positions count from 0", position,
         summary(), num_positions());
  }
}

Dims Mesh::device_location(std::int64_t position) const {
  if (is_single_device()) fail("Mesh: the single device {} has no axes to locate on", summary());
  check_position(position);
  Dims location(axes().size());
  for (std::size_t a = location.size(); a-- > 0;) {
    location[a] = position % axes()[a].size;
    position /= axes()[a].size;
  }
  return location;
}

std::int64_t Mesh::min_global_device_id() const {
  if (size() == 0) fail("Mesh: {} has no device ids, so none is the lowest", summary());
  return id_at(0);
}

std::int64_t Mesh::id_at(std::int64_t position) const {
  check_position(position);
  return is_single_device() ? 0 : global_device_ids()[data_->global_index[position]];
}

std::string_view Mesh::device_at(std::int64_t position) const {
  check_position(position);
  if (is_single_device()) return single_device();
  if (const std::int32_t i = data_->local_index[position]; i >= 0) return local_devices()[i];
  if (global_devices().empty()) return {};
  return global_devices()[data_->global_index[position]];
}

Mesh Mesh::host_mesh() const {
  if (is_single_device()) return on_single_device(cpu_twin(single_device()));
  MeshFields host{.axes = axes(),
                  .global_device_ids = global_device_ids(),
                  .local_device_ids = local_device_ids()};
  for (const std::string& device : local_devices()) host.local_devices.push_back(cpu_twin(device));
  return Mesh(std::move(host));
}

bool Mesh::operator==(const Mesh& other) const {
  return data_ == other.data_ || (hash() == other.hash() && fields() == other.fields());
}

}  // namespace shardmesh
