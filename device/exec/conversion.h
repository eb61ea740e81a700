#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "shardmesh/device/exec/executable.h"
#include "shardmesh/device/exec/quantized_batch.h"

namespace shardmesh {

/// What an Executable is to a batch of plain tensors, for one that has quantised ones: this
/// process's part of the plan, for the forms of the tensors. It is a sequence of ordinary copies
/// and of kernels, which meet in scratch memory. A BoundConversion gives it memory and runs it.
/// Once that has compiled it, threads may share it.
class Conversion {
 public:
  /// Plans, and refuses bad arguments. It sends nothing.
  Conversion(std::shared_ptr<const Session> session, std::string name, const QuantizedBatch& batch,
             const Executable::Options& options);

  const Session& session() const { return *session_; }
  const std::vector<Memory>& memories() const { return memories_; }
  /// Roughly the memory that it keeps.
  std::int64_t cost() const;
  /// As for an Executable.
  void check_borrowed(std::span<const Request> requests) const;

 private:
  friend class BoundConversion;

  /// A Request, without its tensors.
  struct Copy {
    std::size_t from;
    std::size_t to;
    std::shared_ptr<const Mosaic> from_mosaic;
    std::shared_ptr<const Mosaic> to_mosaic;
  };

  /// The engine makes its copies, and then the kernels do its tasks.
  struct Step {
    /// The first step starts with one request for each of the batch's. Those of plain tensors are
    /// the caller's own; the others copy nothing, but have every process check in.
    bool opens = false;
    std::vector<Copy> copies;
    std::unique_ptr<Executable> executable;
    std::vector<quantize::PlannedTask> tasks;
  };

  /// A tensor in scratch memory.
  struct Scratch {
    std::shared_ptr<const DTensorForm> form;
    Dims offsets;  ///< By component.
  };

  void plan(const QuantizedBatch& batch, const Executable::Options& options, std::int64_t cap);
  void add_scratch(const quantize::Staging& staging);
  /// `tensors` are the batch's, and then those of the scratch.
  std::vector<Request> requests_of(const Step& step, const QuantizedBatch& batch,
                                   const std::vector<DTensor>& tensors) const;

  std::shared_ptr<const Session> session_;
  std::string name_;
  std::shared_ptr<const std::vector<std::string>> names_;
  std::vector<Memory> memories_;
  std::vector<Scratch> scratch_;
  std::map<Memory, std::int64_t> scratch_bytes_;
  std::int64_t engine_scratch_ = 0;
  std::vector<std::size_t> blanks_;  // By tensor of the batch: an empty one on its mesh.
  std::vector<Step> steps_;
};

}  // namespace shardmesh
