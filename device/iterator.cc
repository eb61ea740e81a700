#include "shardmesh/device/iterator.h"

#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fail.h"

namespace shardmesh {
namespace {

constexpr std::string_view kIterator = "DistributedIterator";

/// For each GPU of the mesh, a stream that no other operation uses: the default stream's side queue
/// carries large relayouts, so this is the side queue of that.
Streams copy_streams(const Mesh& mesh) {
  const auto session = Session::current();
  const auto bound = session->bind(kIterator, mesh);
  Streams streams;
  for (const std::int64_t position : bound->positions) {
    const Memory memory = session->memory_of(bound->placement[position].rank);
    if (!memory.is_gpu()) continue;
    Backend& gpu = backend(memory);
    if (memory.ordinal >= std::ssize(streams)) streams.resize(memory.ordinal + 1);
    streams[memory.ordinal] = gpu.side_queue(gpu.side_queue(gpu.queue({})))->stream().stream;
  }
  return streams;
}

void check_count(std::size_t elements, std::size_t layouts) {
  if (elements != layouts) {
    fail("{}: a batch has {} elements, but there are {} layouts; give one for each", kIterator,
         elements, layouts);
  }
}

}  // namespace

DistributedIterator::DistributedIterator(Source source, std::int64_t prefetch, Device& device)
    : source_(std::move(source)), prefetch_(prefetch), device_(device) {
  if (prefetch < 0) fail("{}: prefetch is {}; give 0 or more batches", kIterator, prefetch);
}

void DistributedIterator::set_element_layouts(std::vector<Layout> layouts) {
  layouts_ = std::move(layouts);
}

Worker::Future DistributedIterator::start_copy(const std::vector<Element>& elements) {
  struct Whole {
    Tensor tensor;
    Layout layout;
    Streams streams;
  };
  if (layouts_) check_count(elements.size(), layouts_->size());
  std::vector<std::variant<Whole, DTensor>> parts;
  for (const Element& element : elements) {
    const auto* lazy = std::get_if<LazyArray>(&element);
    const Dims& shape = lazy != nullptr ? lazy->shape : std::get<Tensor>(element).shape();
    const Layout layout =
        layouts_ ? (*layouts_)[parts.size()] : default_layout(kIterator, std::ssize(shape));
    layout.check_shape(kIterator, shape);
    if (lazy != nullptr) {
      parts.emplace_back(from_callback(lazy->read, shape, lazy->dtype, layout,
                                       copy_streams(layout.mesh()), device_));
    } else if (const auto& whole = std::get<Tensor>(element); whole.memory().is_gpu()) {
      // Nothing to hide, and on the default stream it stays ahead of the source's next write.
      parts.emplace_back(device_.distribute(whole, layout));
    } else {
      parts.emplace_back(Whole{whole, layout, copy_streams(layout.mesh())});
    }
  }
  return worker_.submit([parts = std::move(parts), &device = device_] {
    std::vector<DTensor> batch;
    for (const auto& part : parts) {
      const auto* whole = std::get_if<Whole>(&part);
      batch.push_back(whole == nullptr ? std::get<DTensor>(part)
                                       : device.distribute(whole->tensor, whole->layout,
                                                           {.streams = whole->streams}));
    }
    return batch;
  });
}

void DistributedIterator::fill() {
  while (source_ && num_prefetched() <= prefetch_) {
    if (!ahead_.empty()) {
      const auto* last = std::get_if<Worker::Future>(&ahead_.back());
      if (last == nullptr) return;  // Nothing more is read until the failure has had its turn.
      last->wait();
    }
    try {
      if (const auto elements = source_()) {
        ahead_.emplace_back(start_copy(*elements));
      } else {
        source_ = nullptr;
      }
    } catch (const std::exception&) {
      ahead_.emplace_back(std::current_exception());
    }
  }
}

std::optional<std::vector<DTensor>> DistributedIterator::next() {
  fill();
  if (ahead_.empty()) return std::nullopt;
  // An interrupted wait loses no batch.
  if (const auto* copy = std::get_if<Worker::Future>(&ahead_.front())) copy->wait();
  const Prefetched first = std::move(ahead_.front());
  ahead_.pop_front();
  if (const auto* failure = std::get_if<std::exception_ptr>(&first)) {
    std::rethrow_exception(*failure);
  }
  std::vector<DTensor> batch = std::get<Worker::Future>(first).get();
  if (!layouts_) return batch;
  check_count(batch.size(), layouts_->size());
  for (std::size_t e = 0; e < batch.size(); ++e) {
    if (batch[e].layout() != (*layouts_)[e]) batch[e] = device_.relayout(batch[e], (*layouts_)[e]);
  }
  return batch;
}

}  // namespace shardmesh
