#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "shardmesh/device/exec/binding.h"
#include "shardmesh/device/exec/conversion.h"
#include "shardmesh/quantize/kernel.h"

namespace shardmesh {

/// A Conversion with the memory of one batch. The conversion and the batch must outlive it.
class BoundConversion {
 public:
  /// Allocates the scratch. `fresh` is the conversion again, if it is yet to be compiled.
  BoundConversion(const Conversion& conversion, Conversion* fresh, const QuantizedBatch& batch,
                  Resources& resources, const Queues& queues);

  /// Orders the coming work after the earlier uses of each buffer.
  void use(const Queues& queues) const;
  void run(const Queues& queues);
  std::int64_t scratch_bytes() const;

 private:
  struct Step {
    std::vector<Request> requests;
    std::optional<Binding> binding;
    std::vector<std::pair<Memory, std::unique_ptr<quantize::Kernel>>> kernels;
  };

  void bind(Conversion* fresh, const Queues& queues);
  void bind_tasks(const std::vector<quantize::PlannedTask>& tasks, Step& step);
  quantize::Port port_of(const quantize::PlannedPort& port) const;
  /// Tells the processes that would wait for this one in `first` or a later step of the exception
  /// that is being handled.
  void fail_peers(std::size_t first) const;

  const Conversion& conversion_;
  const QuantizedBatch& batch_;
  Resources& resources_;
  std::map<Memory, std::shared_ptr<Buffer>> scratch_;
  SharedScratch engine_scratch_;
  std::vector<DTensor> tensors_;  // The batch's, and then those of the scratch.
  std::deque<Step> steps_;
  std::int64_t bytes_written_ = 0;  // By the kernels.
};

}  // namespace shardmesh
