#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "shardmesh/device/exec/request.h"
#include "shardmesh/quantize/conversion_plan.h"

namespace shardmesh {

inline bool has_quantized(std::span<const Request> requests) {
  return std::ranges::any_of(requests, &Request::has_quantized);
}

/// Numbers the tensors of a batch that has quantised ones, and whose results all exist. A quantised
/// destination gets one number however many requests write it, since they may share its blocks.
class QuantizedBatch {
 public:
  explicit QuantizedBatch(std::span<const Request> requests);

  std::span<const Request> requests() const { return requests_; }
  /// Of a quantised tensor, each plane.
  const std::vector<DTensor>& tensors() const { return tensors_; }
  bool is_written(std::size_t tensor) const { return written_[tensor]; }
  /// The number of each tensor of an end, or of its codes.
  const std::vector<std::size_t>& sources(std::size_t request) const {
    return numbers_[2 * request];
  }
  const std::vector<std::size_t>& outs(std::size_t request) const {
    return numbers_[2 * request + 1];
  }

  /// Of the formats and the numbering. It is the same in every process.
  std::uint64_t label() const { return label_; }
  /// Also of the forms of all planes.
  std::uint64_t local_label() const;

 private:
  std::span<const Request> requests_;
  std::vector<DTensor> tensors_;
  std::vector<bool> written_;
  std::vector<std::vector<std::size_t>> numbers_;
  std::uint64_t label_ = 0;
};

/// What the requests with a quantised end ask for.
struct Orders {
  std::vector<quantize::Job> jobs;
  std::vector<quantize::Shipment> copies;  ///< Those that need no kernel of their own.
};

/// `operands` start with the batch's tensors. `blank_beside(tensor)` is a float32 operand with no
/// elements on the tensor's mesh, to be the source of constants. Throws InvalidArgument.
Orders read_orders(std::string_view operation, const QuantizedBatch& batch,
                   std::span<const quantize::Operand> operands,
                   const std::function<std::size_t(std::size_t)>& blank_beside);

}  // namespace shardmesh
