#include "shardmesh/device/tensor/whole.h"

#include "shardmesh/device/cluster.h"
#include "shardmesh/mesh/device_name.h"

namespace shardmesh {

DTensor on_own_device(std::string_view operation, const Session& session, const Tensor& array) {
  const std::int32_t index = session.device_in(operation, array.memory());
  if (index == 0) return DTensor(array);
  const Mesh mesh = Mesh::on_single_device(DeviceName{.type = "GPU", .index = index}.to_string());
  return assemble(array.shape(), array.dtype(), Layout::on_single_device(mesh), {array},
                  {{0, index}});
}

Mesh hosts_of(std::string_view operation, const Session& session,
              std::span<const DTensor> tensors) {
  std::vector<Mesh> meshes;
  for (const DTensor& tensor : tensors) meshes.push_back(tensor.layout().mesh());
  MeshOptions options;
  for (const std::int32_t process : session.processes_of(operation, meshes)) {
    const Client& client = session.clients()[process];
    options.devices.push_back(DeviceName{client.job, 0, client.task, "CPU", 0}.to_string());
  }
  return create_mesh({{"client", std::ssize(options.devices)}}, options);
}

}  // namespace shardmesh
