#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shardmesh/device/device.h"
#include "shardmesh/quantize/format.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// A tensor that is stored as narrow codes, and a scale for each block of them. A value is its code
/// times its block's scale. It converts to a View, so it can be the source or the destination of
/// any copy: from plain values the copy quantises, to them it dequantises, and between two
/// quantised tensors it moves codes and scales unchanged.
///
///     Quantized q = empty_quantized({4096, 4096}, columns, "fp8");
///     device.relayout_into(weight, q);
///     DTensor back = device.relayout(q, rows, {.dtype = DType::kBFloat16});
///
/// Immutable, cheap to copy, and safe to share between threads.
class Quantized {
 public:
  /// Shares the tensors' memory. `kind` is "fp8", "mxfp8", "mxfp4" or "nvfp4", which alone has a
  /// `global_scale`. Packed codes and E8M0 scales may be given as uint8. Throws InvalidArgument
  /// unless the shapes fit the blocks, and every device has the scales of its codes.
  Quantized(const DTensor& codes, const DTensor& scales, std::string_view kind,
            const QuantizedOptions& options = {},
            const std::optional<DTensor>& global_scale = std::nullopt);

  /// Of the values. Packed codes have half as many columns.
  const Dims& shape() const;
  const Layout& layout() const;
  const QuantizedFormat& format() const;

  const DTensor& codes() const { return planes()[0]; }
  const DTensor& scales() const { return planes()[1]; }
  std::optional<DTensor> global_scale() const;
  /// The codes, the scales, and any global scale.
  std::span<const DTensor> planes() const;

  std::string to_string() const;

 private:
  friend Quantized empty_quantized(const Dims&, const Layout&, const QuantizedFormat&,
                                   const Streams&, Device&);
  struct State;

  explicit Quantized(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

/// Allocates a quantised tensor whose values have `layout`, without setting it. Throws
/// InvalidArgument, naming the `block=` to use, if the layout cuts a block whose scale the devices
/// cannot share.
Quantized empty_quantized(const Dims& shape, const Layout& layout, std::string_view kind,
                          const QuantizedOptions& options = {}, const Streams& streams = {},
                          Device& device = default_device());
/// Likewise, in the format of another.
Quantized empty_quantized(const Dims& shape, const Layout& layout, const QuantizedFormat& format,
                          const Streams& streams = {}, Device& device = default_device());

using PlainOrQuantized = std::variant<DTensor, Quantized>;

/// `Device::relayout`, except that a quantised source gives a quantised result, with the same codes
/// and scales. It takes no dtype.
std::vector<PlainOrQuantized> relayout_as_stored(std::span<const View> sources,
                                                 std::span<const Layout> layouts,
                                                 const RelayoutOptions& options = {},
                                                 Device& device = default_device());

}  // namespace shardmesh
#pragma GCC visibility pop
