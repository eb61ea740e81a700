#include "shardmesh/device/exec/bound_conversion.h"

#include <algorithm>
#include <set>

#include "shardmesh/device/exec/run.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh {

BoundConversion::BoundConversion(const Conversion& conversion, Conversion* fresh,
                                 const QuantizedBatch& batch, Resources& resources,
                                 const Queues& queues)
    : conversion_(conversion),
      batch_(batch),
      resources_(resources),
      engine_scratch_(conversion.engine_scratch_),
      tensors_(batch.tensors()) {
  try {
    bind(fresh, queues);
  } catch (...) {
    fail_peers(0);
    throw;
  }
}

void BoundConversion::bind(Conversion* fresh, const Queues& queues) {
  for (const auto& [memory, bytes] : conversion_.scratch_bytes_) {
    scratch_[memory] =
        bytes > 0 ? std::make_shared<Buffer>(memory, bytes, resources_.allocator, queues[memory])
                  : std::make_shared<Buffer>(memory, nullptr, queues[memory]);
  }
  for (const auto& [form, offsets] : conversion_.scratch_) {
    std::vector<DTensor::Storage> storage;
    for (std::size_t c = 0; c < offsets.size(); ++c) {
      const TensorForm& own = form->components[c].form;
      const std::shared_ptr<Buffer>& buffer = scratch_.at(own.memory);
      storage.push_back(
          {buffer, own.shape[0] == 0 ? nullptr : static_cast<char*>(buffer->data()) + offsets[c]});
    }
    tensors_.emplace_back(form, std::move(storage));
  }
  for (std::size_t s = 0; s < conversion_.steps_.size(); ++s) {
    const Conversion::Step& planned = conversion_.steps_[s];
    Step& step = steps_.emplace_back();
    bind_tasks(planned.tasks, step);
    if (!planned.executable) continue;
    step.requests = conversion_.requests_of(planned, batch_, tensors_);
    std::vector<DTensor> results;
    step.binding.emplace(*planned.executable, step.requests, resources_, queues, results,
                         &engine_scratch_);
    if (fresh != nullptr) fresh->steps_[s].executable->compile(*step.binding);
  }
}

quantize::Port BoundConversion::port_of(const quantize::PlannedPort& port) const {
  const auto& [number, site, rect] = port;
  const DTensor& tensor = tensors_[number];
  const auto& components = tensor.form()->components;
  const auto found =
      std::ranges::lower_bound(components, site.position, {}, &DTensorForm::Component::position);
  const auto bytes_to = [&](std::int64_t spaced) {
    return quantize::strided_offset(spaced, tensor.shape(), found->form.strides) *
           size_of(tensor.dtype());
  };
  const std::int64_t first = bytes_to(site.first);
  return {static_cast<std::byte*>(tensor.storage()[found - components.begin()].data) + first,
          rect.rows.size() > 1 ? bytes_to(site.first + site.down) - first : 0,
          rect.columns.size() > 1 ? bytes_to(site.first + site.across) - first : 0,
          rect.rows.start,
          rect.rows.stop,
          rect.columns.start,
          rect.columns.stop};
}

void BoundConversion::bind_tasks(const std::vector<quantize::PlannedTask>& tasks, Step& step) {
  std::map<Memory, quantize::Tasks> by_memory;
  for (const quantize::PlannedTask& planned : tasks) {
    quantize::Tasks& all = by_memory[conversion_.session().memory_of(planned.rank)];
    quantize::Task& task = all.tasks.emplace_back(planned.task);
    const bool decodes = task.work == quantize::Work::kDecode;
    const auto bound = [&](const quantize::PlannedPort& port, bool written) {
      if (written && port.tensor < batch_.tensors().size())
        bytes_written_ += port.rect.area() * size_of(tensors_[port.tensor].dtype());
      return port_of(port);
    };
    if (planned.values) task.values = bound(*planned.values, decodes);
    if (planned.table) task.table = port_of(*planned.table);
    task.first_port = static_cast<std::uint32_t>(all.ports.size());
    task.num_code_ports = static_cast<std::uint32_t>(planned.codes.size());
    task.num_scale_ports = static_cast<std::uint32_t>(planned.scales.size());
    for (const auto* ports : {&planned.codes, &planned.scales}) {
      for (const quantize::PlannedPort& port : *ports) all.ports.push_back(bound(port, !decodes));
    }
  }
  for (auto& [memory, all] : by_memory) {
    step.kernels.emplace_back(memory, memory.is_gpu() ? quantize::gpu_kernel(memory.ordinal, all)
                                                      : quantize::cpu_kernel(std::move(all)));
  }
}

void BoundConversion::use(const Queues& queues) const {
  if (queues.gpus().empty()) return;
  for (std::size_t t = 0; t < batch_.tensors().size(); ++t) {
    const Buffer* last = nullptr;
    for (const DTensor::Storage& storage : tensors_[t].storage()) {
      if (std::exchange(last, storage.buffer.get()) == storage.buffer.get()) continue;
      storage.buffer->use(queues[storage.buffer->memory()],
                          batch_.is_written(t) ? Access::kWrite : Access::kRead);
    }
  }
  for (const auto& [memory, buffer] : scratch_) buffer->use(queues[memory], Access::kWrite);
  for (const Step& step : steps_) {
    if (step.binding) step.binding->use(queues);
  }
}

void BoundConversion::run(const Queues& queues) {
  std::size_t s = 0;
  try {
    for (; s < steps_.size(); ++s) {
      Step& step = steps_[s];
      const auto bind = [&]() -> Binding& { return *step.binding; };
      if (step.binding)
        shardmesh::run(*conversion_.steps_[s].executable, std::ref(bind), resources_, queues);
      for (const auto& [memory, kernel] : step.kernels)
        resources_.count(&DeviceStats::launches, kernel->run(queues[memory]));
    }
  } catch (...) {
    queues.mark();
    fail_peers(s + 1);
    throw;
  }
  resources_.count(&DeviceStats::bytes_written, bytes_written_);
  queues.mark();
}

void BoundConversion::fail_peers(std::size_t first) const {
  std::set<const Communicator*> told;
  for (const Conversion::Step& step : std::span(conversion_.steps_).subspan(first)) {
    if (!step.executable || !told.insert(step.executable->communicator()).second) continue;
    try {
      step.executable->or_fail([] { throw; });
    } catch (...) {  // NOLINT(bugprone-empty-catch): the caller throws it again.
    }
  }
}

std::int64_t BoundConversion::scratch_bytes() const {
  std::int64_t bytes = engine_scratch_.bytes();
  for (const auto& entry : conversion_.scratch_bytes_) bytes += entry.second;
  return bytes;
}

}  // namespace shardmesh
