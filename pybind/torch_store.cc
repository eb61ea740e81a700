#include "shardmesh/pybind/torch_store.h"

#include <pybind11/stl.h>

#include "shardmesh/collectives/gloo/gloo_store.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/pybind/gil.h"

namespace shardmesh::python {
namespace {

namespace py = pybind11;

py::module_ launch_module() { return py::module_::import("shardmesh._launch"); }

/// Makes a call into Python from any thread.
template <class Call>
std::invoke_result_t<Call> call(std::string_view callee, Call make) {
  const HeldGil gil;
  try {
    return make();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string_view what = error.what();
    fail<CommunicationError>("{} failed: {}", callee, what.substr(0, what.find('\n')));
  }
}

class TorchGloo final : public GlooGroup {
 public:
  explicit TorchGloo(py::object group) : group_(keep(std::move(group))) {}

  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    call("Gloo", [&] { group_->attr("exchange")(views(sends), views(receives)); });
  }

  void cancel() override {
    call("Gloo", [&] { group_->attr("cancel")(); });
  }

 private:
  static py::list views(std::span<const Message> messages) {
    py::list all;
    for (const Message& m : messages) {
      all.append(py::make_tuple(m.rank, py::memoryview::from_memory(m.data, m.bytes)));
    }
    return all;
  }

  std::shared_ptr<py::object> group_;
};

template <class Interface>
class PythonStore : public Interface {
 public:
  explicit PythonStore(py::object store) : store_(keep(std::move(store))) {}

  void set(const std::string& key, const std::string& value) override {
    call(kName, [&] { store().attr("set")(full(key), py::bytes(value)); });
  }

  // Its `get` would wait for a missing key. Each key has one eraser, so none vanishes in between.
  std::optional<std::string> get(const std::string& key) override {
    if (!contains(key)) return std::nullopt;
    return call(kName, [&] { return py::cast<std::string>(store().attr("get")(full(key))); });
  }

  bool contains(const std::string& key) override {
    return call(kName,
                [&] { return py::cast<bool>(store().attr("check")(std::vector{full(key)})); });
  }

  void erase(const std::string& key) override {
    call(kName, [&] { store().attr("delete_key")(full(key)); });
  }

 protected:
  const py::object& store() const { return *store_; }
  static std::string full(const std::string& key) { return "shardmesh." + key; }

 private:
  static constexpr std::string_view kName = "the store";

  std::shared_ptr<py::object> store_;
};

class TorchStore final : public PythonStore<GlooStore> {
 public:
  using PythonStore::PythonStore;

  std::shared_ptr<GlooGroup> connect(const std::string& name, int rank, int size,
                                     double timeout) override {
    return call("Gloo", [&] {
      return std::make_shared<TorchGloo>(
          launch_module().attr("GlooGroup")(store(), full(name), rank, size, timeout));
    });
  }
};

}  // namespace

std::shared_ptr<Store> wrap_torch_store(py::object store) {
  if (launch_module().attr("has_gloo")(store).cast<bool>()) {
    return std::make_shared<TorchStore>(std::move(store));
  }
  return std::make_shared<PythonStore<Store>>(std::move(store));
}

}  // namespace shardmesh::python
