#include "shardmesh/pybind/torch_store.h"

#include <pybind11/stl.h>

#include "shardmesh/collectives/store/directory_store.h"
#include "shardmesh/collectives/store/framework_store.h"
#include "shardmesh/collectives/store/tcp_store.h"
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

class PythonStore final : public FrameworkStore {
 public:
  explicit PythonStore(const py::object& store)
      : store_(keep(store)), has_gloo_(launch_module().attr("has_gloo")(store).cast<bool>()) {}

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

  std::shared_ptr<Store> after_meeting(std::uint64_t session, std::int32_t process) override {
    using Address = std::optional<std::pair<std::string, int>>;
    const auto ask = [&](const char* name) { return launch_module().attr(name)(store()); };
    if (const auto address = call(kName, [&] { return ask("tcp_address").cast<Address>(); })) {
      return connect_to_tcp_store(address->first, address->second,
                                  full(fmt::format("{:x}.", session)));
    }
    // Such a store only appends, so heartbeats and data would grow its file for ever.
    if (const auto file = call(kName, [&] { return ask("file_path").cast<std::string>(); });
        !file.empty()) {
      return make_passing_directory_store(fmt::format("{}.shardmesh.{:x}", file, session), process);
    }
    return call(kName, [&] { return std::make_shared<PythonStore>(ask("own_connection")); });
  }

  bool has_gloo() const override { return has_gloo_; }

  std::shared_ptr<GlooGroup> connect(const std::string& name, int rank, int size,
                                     double timeout) override {
    return call("Gloo", [&] {
      return std::make_shared<TorchGloo>(
          launch_module().attr("GlooGroup")(store(), full(name), rank, size, timeout));
    });
  }

 private:
  static constexpr std::string_view kName = "the store";

  const py::object& store() const { return *store_; }
  static std::string full(const std::string& key) { return "shardmesh." + key; }

  std::shared_ptr<py::object> store_;
  bool has_gloo_;
};

}  // namespace

std::shared_ptr<Store> wrap_torch_store(const py::object& store) {
  return std::make_shared<PythonStore>(store);
}

}  // namespace shardmesh::python
