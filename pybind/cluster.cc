// Jobs, GPUs and create_mesh.

#include "shardmesh/device/cluster.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/pybind/bindings.h"
#include "shardmesh/pybind/torch_store.h"

namespace shardmesh::python {
namespace {

/// For `sm.channel`.
struct OpenChannel {
  std::optional<Channel> channel;
};

void start(double timeout, std::optional<double> liveness, std::optional<int> rank,
           std::optional<int> size, const py::object& directory, const py::object& store,
           const py::object& all_gather, const std::optional<py::bytes>& id,
           const std::optional<std::string>& job,
           const std::optional<std::map<std::string, int>>& jobs,
           const std::optional<std::string>& host, std::optional<int> gpu,
           std::optional<bool> direct) {
  JobOptions options{.timeout = timeout,
                     .rank = rank,
                     .size = size,
                     .job = job.value_or(""),
                     .host = host.value_or(""),
                     .gpu = gpu,
                     .direct = direct,
                     .liveness = liveness};
  if (id) options.unique_id = *id;
  if (jobs) options.jobs = *jobs;
  if (!directory.is_none()) {
    options.directory = py::module_::import("os").attr("fsencode")(directory).cast<std::string>();
  }
  if (!store.is_none()) options.store = wrap_torch_store(store);
  options.launcher_store = [timeout]() -> std::shared_ptr<Store> {
    const HeldGil gil;
    return wrap_torch_store(py::module_::import("shardmesh._launch").attr("torch_store")(timeout));
  };
  if (!all_gather.is_none()) {
    options.all_gather = [&](const std::string& bytes) {
      const HeldGil gil;
      return all_gather(py::bytes(bytes)).cast<std::vector<std::string>>();
    };
  }
  without_gil([&] { initialize(options); });
}

void stop() {
  const std::optional<std::string> failure = without_gil(shutdown);
  if (failure) {
    py::module_::import("warnings")
        .attr("warn")("shardmesh: " + *failure, py::handle(PyExc_RuntimeWarning));
  }
}

py::list list_links() {
  py::list peers;
  for (const PeerLinks& peer : without_gil(links)) {
    peers.append(py::dict("job"_a = peer.job, "rank"_a = peer.rank, "cpu"_a = peer.cpu,
                          "cpu_reason"_a = peer.cpu_reason, "gpu"_a = peer.gpu,
                          "gpu_reason"_a = peer.gpu_reason));
  }
  return peers;
}

Mesh make_mesh(py::handle axes, const std::optional<std::string>& device_type, py::handle devices,
               const std::optional<std::vector<int>>& clients,
               const std::optional<std::string>& job, const std::string& name) {
  constexpr std::string_view kWanted = "a dict of sizes by axis name, or a list of such pairs";
  const py::object pairs =
      py::hasattr(axes, "items") ? axes.attr("items")() : py::reinterpret_borrow<py::object>(axes);
  if (!py::isinstance<py::iterable>(pairs)) refuse_type(axes, "create_mesh: axes", kWanted);
  std::vector<MeshAxis> list;
  for (const py::handle pair : pairs) {
    if (!py::isinstance<py::sequence>(pair) || py::len(pair) != 2 ||
        !py::isinstance<py::str>(pair[py::int_(0)])) {
      refuse_type(axes, "create_mesh: axes", kWanted);
    }
    list.push_back({pair[py::int_(0)].cast<std::string>(),
                    to_integer(pair[py::int_(1)], "create_mesh: a size")});
  }
  MeshOptions options{
      .device_type = device_type.value_or(""), .job = job.value_or(""), .name = name};
  if (!devices.is_none()) options.devices = to_names(devices, "create_mesh: devices");
  if (clients) options.clients = *clients;
  if ((!devices.is_none() && options.devices.empty()) || (clients && clients->empty())) {
    fail("create_mesh: devices or clients is empty; list some, or pass None");
  }
  return without_gil([&] { return create_mesh(list, options); });
}

}  // namespace

void bind_cluster(py::module_& module) {
  module.def("initialize", &start, "timeout"_a = 300.0, py::kw_only(), "liveness"_a = py::none(),
             "rank"_a = py::none(), "size"_a = py::none(), "directory"_a = py::none(),
             "store"_a = py::none(), "all_gather"_a = py::none(), "unique_id"_a = py::none(),
             "job"_a = py::none(), "jobs"_a = py::none(), "host"_a = py::none(),
             "gpu"_a = py::none(), "direct"_a = py::none(),
             R"doc(
Joins the job's other processes. Under torchrun, mpirun and srun it needs no arguments.

Launch variables that are incomplete or contradict each other are an error, and so is `sbatch`
without `srun`. It never falls back to a job of one.

Args:
    timeout: The seconds that any one wait may take.
    liveness: The seconds that a peer, or the store, may be silent. The default is `timeout`.
    rank: This process's place in its job, given with `size`. The default is the launcher's.
    directory: A place to meet that all processes see. It may be on NFS, unless that is mounted
        with `nocto`. Files of earlier runs are ignored.
    store: A torch.distributed store to meet through.
    all_gather: A function that gives every process's bytes, in order. It is called only at
        start-up.
    unique_id: What `unique_id()` gave in one of the processes. They can then share a GPU only
        if all are on one host.
    job: This job's name, to join jobs that were launched apart.
    jobs: The size of each of those jobs, by name.
    host: Processes that give one name count as one host. The default is the machine's name.
    gpu: This process's physical GPU. The default is its local rank modulo the GPUs that it
        sees. With no launcher, the local rank is its place among its job's processes on the
        host.
    direct: False keeps the processes of one host from sharing memory.
)doc");
  module.def("shutdown", &stop,
             "Leaves the job, so that initialize can start afresh. Also runs at exit.");
  py::class_<OpenChannel>(module, "Channel", "This thread's channel, until it is closed.")
      .def(py::init([](const std::string& name) {
             auto open = std::make_unique<OpenChannel>();
             open->channel.emplace(name);
             return open;
           }),
           "name"_a)
      .def("close", [](OpenChannel& self) { self.channel.reset(); });
  module.def("current_channel", &current_channel, "The name of this thread's channel.");
  module.def("is_initialized", &is_initialized,
             "Whether initialize has been called, and shutdown not since.");
  module.def("client_id", &client_id, "This process's rank in its job.");
  module.def("num_clients", &num_clients, "The number of processes in this job.");
  module.def("job_name", &job_name, "The name of this process's job.");
  module.def(
      "unique_id", [] { return py::bytes(without_gil(unique_id)); },
      "Bytes through which GPU jobs can join; pass them to initialize in every process.");
  module.def("set_logical_gpus", &set_logical_gpus, "count"_a, WithoutGil(),
             "Gives this process count GPUs, which share its physical ones; 0 undoes it.");
  module.def("set_nccl_self_send", &set_nccl_self_send, "enabled"_a, WithoutGil(),
             "For testing: passes data between logical GPUs through NCCL.");
  module.def("set_peer_access", &set_peer_access, "enabled"_a, WithoutGil(),
             "Has GPUs of one host use each other's memory directly where they can, in place of "
             "NCCL. In a job, call it before initialize.");
  module.def("links", &list_links,
             "For each other process: its job and rank, and the link that carries CPU and GPU data "
             "to it, with the reason.");
  module.def("num_gpus", &num_gpus, WithoutGil(), "The GPUs that a mesh can use in this process.");
  module.def("create_mesh", &make_mesh, "axes"_a, "device_type"_a = py::none(), py::kw_only(),
             "devices"_a = py::none(), "clients"_a = py::none(), "job"_a = py::none(),
             "name"_a = "",
             R"doc(
A mesh on devices that exist. In a job, the processes share it equally, in order.

Args:
    axes: The size of each axis, by name, from major to minor.
    device_type: "CPU", the default, or "GPU".
    devices: Names such as "GPU:3", by position. A name that is listed twice is two devices in
        one memory.
    clients: The ranks that share it. The default is all of the job's.
    job: Another job that has joined, whose mesh this is.
)doc");
  // Before the interpreter goes, since the watchdog may be calling a Python store.
  py::module_::import("atexit").attr("register")(module.attr("shutdown"));
}

}  // namespace shardmesh::python
