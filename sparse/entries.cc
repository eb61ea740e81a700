#include "shardmesh/sparse/entries.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "shardmesh/core/fail.h"
#include "shardmesh/device/creation.h"
#include "shardmesh/runtime/scalar.h"

namespace shardmesh {
namespace {

void check_arrays(std::string_view what, const SparseTensor& tensor) {
  const Dims& values = tensor.values.shape();
  const Dims& indices = tensor.indices.shape();
  if (values.size() != 1 || indices != Dims{values[0], std::ssize(tensor.shape)}) {
    fail(
        "{} has indices of shape {} and values of shape {}; for n entries of shape {}, give (n, "
        "{}) "
        "and (n,)",
        what, to_string(indices), to_string(values), to_string(tensor.shape), tensor.shape.size());
  }
  if (tensor.indices.dtype() != DType::kInt64) {
    fail("{} has indices of dtype {}; convert them to int64", what, name(tensor.indices.dtype()));
  }
}

const Layout& on_host() {
  static const Layout layout = Layout::on_single_device(Mesh::on_single_device("CPU:0"));
  return layout;
}

// The sizes change with the data, so these make no plan where a plain copy will do.

void download(const Tensor& from, void* to, Device& device) {
  if (from.num_bytes() == 0) return;
  if (from.memory().is_gpu() || from.strides() != dense_strides(from.shape())) {
    return device.copy_into(from, host_view(to, from.dtype(), from.shape()));
  }
  std::memcpy(to, from.data(), from.num_bytes());
}

Tensor upload(const Tensor& from, Memory memory, Device& device) {
  if (memory.is_gpu()) return device.copy(from, memory);
  Tensor copy = device.empty(from.shape(), from.dtype(), on_host()).component(0);
  download(from, copy.data(), device);
  return copy;
}

template <class Element>
Wide<Element> load(const std::byte* from) {
  Element element;
  std::memcpy(&element, from, sizeof(element));
  return widen(element);
}

}  // namespace

SparseTensor on_device(const SparseTensor& tensor, std::int32_t device_index) {
  const auto label = [&](const Tensor& t) {
    return Tensor(t.buffer(), t.data(), t.dtype(), t.form(), device_index);
  };
  return {label(tensor.indices), label(tensor.values), tensor.shape};
}

Tensor host_view(const void* data, DType dtype, Dims shape) {
  return {const_cast<void*>(data), dtype, {std::move(shape), {}, Memory::host()}};
}

Entries Entries::read(std::string_view what, const SparseTensor& tensor, Device& device) {
  check_arrays(what, tensor);
  Entries entries(tensor.shape.size(), tensor.values.dtype());
  entries.indices_.resize(num_elements(tensor.indices.shape()));
  entries.values_.resize(tensor.values.num_bytes());
  download(tensor.indices, entries.indices_.data(), device);
  download(tensor.values, entries.values_.data(), device);
  for (std::size_t e = 0; e < entries.size(); ++e) {
    const Index index = entries.index(e);
    for (std::size_t d = 0; d < index.size(); ++d) {
      if (index[d] >= 0 && index[d] < tensor.shape[d]) continue;
      fail("{} has entry {} at {}, outside its shape {}; indices count from 0 within it", what, e,
           to_string(Dims(index.begin(), index.end())), to_string(tensor.shape));
    }
  }
  return entries;
}

SparseTensor Entries::write(const Dims& shape, Memory memory, Device& device) const {
  const auto count = static_cast<std::int64_t>(size());
  const Tensor indices = host_view(indices_.data(), DType::kInt64, {count, std::ssize(shape)});
  const Tensor values = host_view(values_.data(), dtype_, {count});
  return {upload(indices, memory, device), upload(values, memory, device), shape};
}

Tensor Entries::to_dense(std::string_view operation, const Dims& shape, Device& device) const {
  check_shape(operation, shape, dtype_);
  check_reducible(operation, dtype_, Reduction::kSum);
  Tensor dense = zeros(shape, dtype_, on_host(), {}, device).component(0);
  visit_dtype(dtype_, [&](auto element) {
    using Element = decltype(element);
    for (std::size_t first = 0, next = 0; first < size(); first = next) {
      Wide<Element> sum = load<Element>(value(first));
      for (++next; next < size() && std::ranges::equal(index(next), index(first)); ++next) {
        sum = combine<Reduction::kSum>(sum, load<Element>(value(next)));
      }
      const std::int64_t at = std::inner_product(index(first).begin(), index(first).end(),
                                                 dense.strides().begin(), std::int64_t{0});
      element = narrow<Element>(sum);
      std::memcpy(static_cast<Element*>(dense.data()) + at,
                  next - first == 1 ? static_cast<const void*>(value(first)) : &element, item_);
    }
  });
  return dense;
}

void Entries::add(Index index, const std::byte* value) {
  // For so few elements, `insert` takes several times as long.
  for (const std::int64_t i : index) indices_.push_back(i);
  for (std::size_t b = 0; b < item_; ++b) values_.push_back(value[b]);
}

void Entries::sort() {
  const auto less = [&](std::size_t a, std::size_t b) {
    const auto [x, y] = std::ranges::mismatch(index(a), index(b));
    return x != index(a).end() ? *x < *y : std::memcmp(value(a), value(b), item_) < 0;
  };
  std::vector<std::size_t> order(size());
  std::iota(order.begin(), order.end(), 0);
  if (std::is_sorted(order.begin(), order.end(), less)) return;
  std::stable_sort(order.begin(), order.end(), less);  // A merge, which suits sorted runs.
  Entries sorted(rank_, dtype_);
  sorted.indices_.reserve(indices_.size());
  sorted.values_.reserve(values_.size());
  for (const std::size_t entry : order) sorted.add(index(entry), value(entry));
  *this = std::move(sorted);
}

std::string Entries::encode() const {
  std::string message(reinterpret_cast<const char*>(indices_.data()),
                      indices_.size() * sizeof(std::int64_t));
  return message.append(reinterpret_cast<const char*>(values_.data()), values_.size());
}

void Entries::add_encoded(std::span<const std::byte> message) {
  const std::size_t words = message.size() / (rank_ * sizeof(std::int64_t) + item_) * rank_;
  indices_.resize(indices_.size() + words);
  const auto indices = std::as_writable_bytes(std::span(indices_).last(words));
  std::copy_n(message.begin(), indices.size(), indices.begin());
  const auto values = message.subspan(indices.size());
  values_.insert(values_.end(), values.begin(), values.end());
}

}  // namespace shardmesh
