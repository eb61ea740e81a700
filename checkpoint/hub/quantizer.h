#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/checkpoint/hub/model_files.h"

namespace shardmesh::checkpoint {

/// What `export_quantized` adds to an export: it chooses the weights, makes their codes and scales,
/// and describes them in the model's config. It holds the codes of one weight at a time.
class Quantizer {
 public:
  /// Throws InvalidArgument if the result would not be a model that loads.
  Quantizer(const Catalog& from, const std::string& destination, std::string_view kind,
            const QuantizedOptions& options);

  const QuantizedExport& report() const { return report_; }
  /// The codes and the scales that replace a tensor; none if it is kept.
  std::vector<StoredTensor> tensors_for(const std::string& name) const;
  /// Copies `bytes` of one of those. Returns false for any other name.
  bool fetch(const std::string& name, Range bytes, char* to);
  /// Puts the config in place, and copies the source's other small files that the folder lacks.
  void write_model_files(const Folder& folder) const;

 private:
  void choose_weights(bool block_is_given);
  void quantize(const StoredTensor& weight);

  const Catalog& from_;
  QuantizedFormat format_;
  QuantizedExport report_;
  std::string config_;
  const StoredTensor* current_ = nullptr;
  std::vector<std::byte> codes_;
  std::map<std::string, std::vector<std::byte>> scales_;  // By their own names.
};

}  // namespace shardmesh::checkpoint
