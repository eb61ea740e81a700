#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardmesh/checkpoint/error.h"
#include "shardmesh/device/device.h"
#include "shardmesh/device/quantized.h"
#include "shardmesh/notation/rules.h"

/// Sharded checkpoints in safetensors files; `docs/checkpoints.md` has the format and the
/// guarantees. A `path` to read is a saved folder, a `.safetensors` file, or a Hugging Face folder.
///
/// Every call is done on return, and throws InvalidArgument or CheckpointError. Threads may call
/// them at once.
namespace shardmesh {

using NamedTensors = std::map<std::string, DTensor>;
using NamedViews = std::map<std::string, View>;
using NamedLayouts = std::map<std::string, Layout>;

struct CheckpointOptions {
  /// Floating-point tensors are cast to it, and the others kept as they are. So are the scales of
  /// quantised weights. Their codes are dequantised, except by `save`, which keeps them.
  std::optional<DType> dtype;
  Streams streams;
  /// Draws a bar if standard error is a terminal and the work takes a while.
  bool progress_bar = true;
  /// Called on the caller's thread with this process's bytes. It may throw to stop the work.
  std::function<void(std::int64_t done, std::int64_t total)> on_progress;
};

// All processes that hold a device of any of the meshes make the same call to these. An error
// on one is an error on all.

/// Replaces the checkpoint in `directory` at one stroke, or leaves it as it was.
void save(const std::string& directory, const NamedTensors& tensors,
          const CheckpointOptions& options = {}, Device& device = default_device());

/// Reads the named tensors, each straight into its layout.
NamedTensors load(const std::string& path, const NamedLayouts& layouts,
                  const CheckpointOptions& options = {}, Device& device = default_device());
/// Reads all tensors that the rules do not skip.
NamedTensors load(const std::string& path, const Rules& rules,
                  const CheckpointOptions& options = {}, Device& device = default_device());
/// Reads into existing tensors, in their layouts and dtypes. After a CheckpointError they may hold
/// a mixture of old values and loaded ones, but none that failed its checksum.
void load_into(const std::string& path, const NamedTensors& outs,
               const CheckpointOptions& options = {});

// The same for views. These are templates so that lists of DTensors in braces are not ambiguous.

/// It first copies each view to the host memory of the processes that hold it, in equal parts.
/// A Quantized is saved as its codes, and scales that are named after them.
template <class = void>
void save(const std::string& directory, const NamedViews& views,
          const CheckpointOptions& options = {}, Device& device = default_device());
template <>
void save<void>(const std::string&, const NamedViews&, const CheckpointOptions&, Device&);
/// It reads only what the views' own elements need. A Quantized takes stored codes and
/// scales as they are, and quantises stored values.
template <class = void>
void load_into(const std::string& path, const NamedViews& outs,
               const CheckpointOptions& options = {});
template <>
void load_into<void>(const std::string&, const NamedViews&, const CheckpointOptions&);

// The rest work from files alone, in one process and with no device.

struct CheckpointInfo {
  struct Tensor {
    Dims shape;
    DType dtype;
    std::string layout;  ///< That it was saved from, for people to read; may be empty.
    std::int64_t num_shards;
    /// That of `dtype`. For a tensor that cannot be read it is the file's own, and `dtype` is
    /// uint8.
    std::string dtype_name;
    std::int64_t bytes = 0;
  };
  struct File {
    std::string name;
    std::int64_t bytes;
  };

  std::string format;  ///< "shardmesh", "safetensors" or "huggingface".
  bool has_checksums = false;
  std::map<std::string, Tensor> tensors;
  std::vector<File> files;
};

/// Reads only the index or the headers.
CheckpointInfo inspect_checkpoint(const std::string& path);

/// Reads every byte that has a checksum, and describes each damaged file. Throws if the index or
/// the headers that stand for it cannot be read.
std::vector<std::string> verify_checkpoint(const std::string& path,
                                           const CheckpointOptions& options = {});

/// Saves a copy in `directory`, cut as the rules say. Their meshes' devices need not exist.
void reshard_checkpoint(const std::string& path, const std::string& directory, const Rules& rules,
                        const CheckpointOptions& options = {});

inline constexpr std::int64_t kDefaultFileBytes = 5'000'000'000;

/// Writes whole tensors: to one file if `destination` ends in ".safetensors", and else to a Hugging
/// Face folder, in files of at most `max_file_bytes` of data unless a tensor is larger. It replaces
/// the weights there at one stroke.
void export_safetensors(const std::string& path, const std::string& destination,
                        const CheckpointOptions& options = {},
                        std::int64_t max_file_bytes = kDefaultFileBytes);

struct QuantizedExport {
  BlockShape block;
  std::vector<std::string> quantized;  ///< The weights that are now codes and scales.
  std::vector<std::string> kept;       ///< The other weights of two or more dimensions.
};

/// Writes a Hugging Face folder whose linear layers are quantised, as transformers loads them.
/// `kind` must be "fp8". The default block is the largest of 128, 64, 32 and 16 that divides them
/// all. The model's config.json must be beside the source's files, or else in `destination`; it is
/// written with a `quantization_config`, and the tokenizer's files are copied.
QuantizedExport export_quantized(const std::string& path, const std::string& destination,
                                 std::string_view kind, const QuantizedOptions& quantized = {},
                                 const CheckpointOptions& options = {},
                                 std::int64_t max_file_bytes = kDefaultFileBytes);

}  // namespace shardmesh
