#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "shardmesh/collectives/store.h"

namespace shardmesh::python {

/// For an object with the interface of torch.distributed's stores. Any thread may use the result.
std::shared_ptr<Store> wrap_torch_store(const pybind11::object& store);

}  // namespace shardmesh::python
