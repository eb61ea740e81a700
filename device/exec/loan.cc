#include "shardmesh/device/exec/loan.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh {
namespace {

/// Each pass costs two switches between the processes' kernels, so a window is large.
constexpr std::int64_t kLargestWindow = std::int64_t{64} << 20;

std::vector<const ComponentIndex::Entry*> on_gpus(const ComponentIndex& components) {
  std::vector<const ComponentIndex::Entry*> found;
  for (const ComponentIndex::Entry& entry : components.entries()) {
    if (entry.form->memory.is_gpu()) found.push_back(&entry);
  }
  return found;
}

}  // namespace

Loan::Loan(const Executable& executable, std::int64_t max_scratch)
    : executable_(executable),
      max_scratch_(max_scratch),
      components_(on_gpus(executable.components())),
      post_(components_) {}

void Loan::prepare(const RunContext& context, const Queues& queues) {
  // An owner may have freed a Transfer's memory, and got new memory at the same address.
  const direct::Exports& all = context.call->gpu_link().memory().exports();
  const auto is_alive = [&](const direct::ExportPtr& shared) { return all.is_alive(*shared); };
  if (!exported_ || !std::ranges::all_of(exports_, is_alive)) export_all(context, queues);
  exported_ = executable_.pointers() == Pointers::kFixed;
  if (queues.capturing() && graph_slot_ == 0) {
    graph_slot_ = context.call->gpu_link().memory().slot_for_graph();
  }
  slot_ = queues.capturing() ? graph_slot_ : 0;
}

void Loan::export_all(const RunContext& context, const Queues& queues) {
  direct::Exports& all = context.call->gpu_link().memory().exports();
  exports_.clear();
  std::int64_t hidden_bytes = 0;
  std::int64_t num_hidden = 0;
  for (std::size_t c = 0; c < components_.size(); ++c) {
    const ComponentIndex::Entry& entry = *components_[c];
    const auto address = reinterpret_cast<std::intptr_t>(context.binding.bases()[entry.base]);
    const Range reach = entry.form->reach();
    const std::int64_t size = size_of(entry.dtype);
    if (exported_ && !reach.empty() && !all.is_mapped(address)) {
      fail("{}: the memory of one of its tensors has been freed; make a new one",
           executable_.name());
    }
    const bool hidden =
        !reach.empty() && !all.cover(address + reach.start * size, reach.size() * size, exports_);
    post_.addresses()[c] = hidden ? Post::kHidden : reach.empty() ? 0 : address;
    if (hidden) hidden_bytes += num_elements(entry.form->shape) * size;
    if (hidden) ++num_hidden;
  }
  post_.window_address() = post_.window_bytes() = 0;
  if (num_hidden > 0) {
    // A source may be read for several destinations, and each piece is padded.
    const std::int64_t padding = kStagingAlignment * std::min<std::int64_t>(num_hidden, 64);
    const std::int64_t bytes = std::max(
        padding, std::min({2 * hidden_bytes + 64 * padding, max_scratch_, kLargestWindow}));
    // The built-in allocator's memory can be exported, whatever the results come from.
    window_ = context.binding.hold(Memory::gpu(context.call->links().gpu()), bytes,
                                   context.resources.built_in, queues);
    post_.window_address() = reinterpret_cast<std::intptr_t>(window_);
    post_.window_bytes() = bytes;
    if (!all.cover(post_.window_address(), bytes, exports_)) {
      fail<Unavailable>(
          "{}: CUDA cannot share this GPU's memory between processes; pass direct=False to "
          "initialize",
          executable_.name());
    }
  }
  std::ranges::sort(exports_);
  exports_.erase(std::unique(exports_.begin(), exports_.end()), exports_.end());
  all.trim();
}

void Loan::do_duties(std::int32_t launcher, const RunContext& context, const QueuePtr& queue) {
  Links& links = context.call->links();
  Words words;
  context.call->gpu_link().receive(launcher, words);
  std::vector<void*> bases = context.binding.bases();
  bases[0] = window_;
  Duties& duties = duties_[launcher];
  if (words != duties.words) {
    if (graph_slot_ != 0) in_graphs_.push_back(std::move(duties));
    duties = {};
    for (Duty& duty : decode_duties(words)) {
      for (std::vector<BoxOp>* ops : {&duty.before, &duty.after}) {
        for (const BoxOp& op : *ops) duties.bytes += num_elements(op.extent) * size_of(op.to);
        duties.programs.push_back(
            ops->empty() ? nullptr
                         : backend(Memory::gpu(links.gpu()))
                               .compile(std::move(*ops), bases, executable_.pointers()));
      }
    }
    duties.words = std::move(words);
    executable_.trace().note(fmt::format(
        "{} go through a window of {}, because CUDA cannot export their memory (it is managed, or "
        "from a stream-ordered pool)",
        format_bytes(duties.bytes), format_bytes(post_.window_bytes())));
  }
  for (std::size_t p = 0; p < duties.programs.size(); ++p) {
    if (p % 2 == 1) context.call->gpu_link().queue_window(seat_at(launcher), queue);
    if (!duties.programs[p]) continue;
    duties.programs[p]->run(bases, queue);
    context.resources.count(&DeviceStats::launches);
  }
  count_carried(LinkKind::kGpuWindow, duties.bytes);
}

void Loan::end_run() {
  if (!exported_) exports_.clear();
}

}  // namespace shardmesh
