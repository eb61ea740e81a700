#include "shardmesh/kernels/package/invocation.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh::kernels {
namespace {

/// Fills in an Invocation, step by step.
class Binder {
 public:
  Binder(const Manifest& manifest, const Inputs& given, const CallOptions& options, Invocation& out)
      : manifest_(manifest),
        op_(manifest.op),
        given_(given),
        options_(options),
        out_(out),
        types_(manifest.types.size()) {}

  void bind() {
    out_.scope.slots.resize(manifest_.num_slots);
    check_names("inputs", given_);
    check_names("attrs", options_.attrs);
    check_names("args", options_.args);
    check_names("outputs", options_.outputs);
    for (std::size_t t = 0; t < manifest_.num_inputs(); ++t) bind_input(t);
    out_.signature = manifest_.rule.bind(op_, out_.scope.shapes);
    for (const Manifest::Scalar& scalar : manifest_.scalars) bind_scalar(scalar);
    bind_output_types();
    set_dimension_slots();
    for (const auto& [index, extent] : manifest_.extents) {
      out_.signature.dimensions[index].extent = extent.count(out_.scope, limits::kTensorBytes);
    }
    bind_output_shapes();
    set_dimension_slots();
  }

 private:
  template <class Map>
  void check_names(std::string_view section, const Map& given) const {
    if (given.empty()) return;
    std::vector<std::string_view> known;
    for (std::size_t t = 0; t < manifest_.tensors.size(); ++t) {
      if (section == (t < manifest_.num_inputs() ? "inputs" : "outputs")) {
        known.push_back(manifest_.tensors[t].name);
      }
    }
    for (const Manifest::Scalar& scalar : manifest_.scalars) {
      if (scalar.section == section) known.push_back(scalar.name);
    }
    for (const auto& entry : given) {
      if (std::count(known.begin(), known.end(), entry.first) > 0) continue;
      fail("{}: {} is not one of its {}, which are [{}]", op_, quote(entry.first), section,
           fmt::join(known, ", "));
    }
  }

  bool allows(std::size_t tensor, DType dtype) const {
    const std::vector<DType>& choices = manifest_.types[manifest_.tensors[tensor].type].choices;
    return std::count(choices.begin(), choices.end(), dtype) > 0;
  }

  void bind_type(std::size_t tensor, DType dtype) {
    const Manifest::Tensor& spec = manifest_.tensors[tensor];
    const Manifest::Type& type = manifest_.types[spec.type];
    if (!allows(tensor, dtype)) {
      std::vector<std::string_view> names;
      names.reserve(type.choices.size());
      for (const DType choice : type.choices) names.push_back(name(choice));
      fail("{}: {} is {}, and nothing is converted; give it as {}", op_, quote(spec.name),
           name(dtype), fmt::join(names, ", "));
    }
    if (types_[spec.type].value_or(dtype) != dtype) {
      fail("{}: {} is {}, but an earlier tensor has made its type {} {}; give them one dtype", op_,
           quote(spec.name), name(dtype), type.name, name(*types_[spec.type]));
    }
    types_[spec.type] = dtype;
    out_.scope.slots[type.slot] =
        std::find(type.choices.begin(), type.choices.end(), dtype) - type.choices.begin();
    out_.scope.slots[type.slot + 1] = size_of(dtype);
  }

  void bind_input(std::size_t t) {
    const std::string& input = manifest_.tensors[t].name;
    const auto found = given_.find(input);
    if (found == given_.end()) fail("{}: input {} is missing; add it", op_, quote(input));
    if (const auto* tensor = std::get_if<DTensor>(&found->second)) {
      bind_type(t, tensor->dtype());
      out_.inputs.emplace_back(*tensor);
      out_.tensors.push_back({tensor->dtype(), tensor->layout()});
      out_.scope.shapes.push_back(tensor->shape());
      return;
    }
    const auto* array = std::get_if<Tensor>(&found->second);
    if (array == nullptr) fail("{}: input {} is a tensor; pass an array", op_, quote(input));
    if (array->memory().is_gpu()) {
      fail("{}: input {} is on {} but is not a DTensor; pack or distribute it", op_, quote(input),
           array->memory().to_string());
    }
    // Languages with no float16 hold its bits in 16-bit unsigned integers.
    const bool bits = array->dtype() == DType::kUInt16 && !allows(t, DType::kUInt16) &&
                      allows(t, DType::kFloat16);
    const DType dtype = bits ? DType::kFloat16 : array->dtype();
    bind_type(t, dtype);
    out_.inputs.emplace_back(Tensor(array->buffer(), array->data(), dtype, array->form(), 0));
    out_.tensors.push_back({dtype});
    out_.scope.shapes.push_back(array->shape());
  }

  void bind_scalar(const Manifest::Scalar& scalar) {
    const Scalar* value = scalar.fallback ? &*scalar.fallback : nullptr;
    if (scalar.section != "inputs") {
      const auto& given = scalar.section == "attrs" ? options_.attrs : options_.args;
      if (const auto found = given.find(scalar.name); found != given.end()) value = &found->second;
    } else if (const auto found = given_.find(scalar.name); found != given_.end()) {
      value = std::get_if<Scalar>(&found->second);
      if (value == nullptr)
        fail("{}: input {} is a scalar; pass no tensor", op_, quote(scalar.name));
    }
    if (value == nullptr) {
      fail("{}: {} has no default; give it in {}", op_, quote(scalar.name), scalar.section);
    }
    const auto [parameter, integer] = scalar.convert(op_, *value);
    out_.scalars.push_back(parameter);
    out_.scope.slots[scalar.slot] = integer;
  }

  OutputSpec spec_of(std::size_t tensor) const {
    const auto found = options_.outputs.find(manifest_.tensors[tensor].name);
    return found == options_.outputs.end() ? OutputSpec{} : found->second;
  }

  void bind_output_types() {
    const std::size_t first = manifest_.num_inputs();
    for (std::size_t t = first; t < manifest_.tensors.size(); ++t) {
      const OutputSpec spec = spec_of(t);
      if (spec.dtype) bind_type(t, *spec.dtype);
      if (spec.tensor) bind_type(t, spec.tensor->dtype());
      out_.destinations.push_back(spec.tensor);
    }
    for (std::size_t t = first; t < manifest_.tensors.size(); ++t) {
      const std::size_t type = manifest_.tensors[t].type;
      if (manifest_.types[type].choices.size() == 1) bind_type(t, manifest_.types[type].choices[0]);
      if (!types_[type]) {
        fail("{}: the inputs do not fix the dtype of output {}; give it in outputs", op_,
             quote(manifest_.tensors[t].name));
      }
      Given& output = out_.tensors.emplace_back(Given{*types_[type]});
      if (const auto& tensor = out_.destinations[t - first]) output.layout = tensor->layout();
    }
    for (const std::optional<DType>& type : types_) out_.types.push_back(type.value());
  }

  void bind_shape(std::size_t tensor, const Dims& shape) {
    const Signature::Operand& operand = out_.operand(tensor);
    check_shape(op_, shape, out_.tensors[tensor].dtype);
    for (std::size_t d = 0; d < std::min(shape.size(), operand.size()); ++d) {
      std::int64_t& extent = out_.signature.dimensions[operand[d]].extent;
      if (extent == Dimension::kUnknown) extent = shape[d];
    }
    if (const Dims wanted = out_.signature.shape(operand); shape != wanted) {
      fail("{}: output {} is given shape {}, but the inputs make it {}", op_,
           quote(manifest_.tensors[tensor].name), to_string(shape), to_string(wanted));
    }
  }

  void bind_output_shapes() {
    for (std::size_t t = manifest_.num_inputs(); t < manifest_.tensors.size(); ++t) {
      const OutputSpec spec = spec_of(t);
      if (spec.shape) bind_shape(t, *spec.shape);
      if (spec.tensor) bind_shape(t, spec.tensor->shape());
    }
    for (std::size_t t = manifest_.num_inputs(); t < manifest_.tensors.size(); ++t) {
      const Dims& shape = out_.scope.shapes.emplace_back(out_.signature.shape(out_.operand(t)));
      if (std::count(shape.begin(), shape.end(), Dimension::kUnknown) > 0) {
        fail("{}: the inputs do not fix the shape of output {}; give it in outputs", op_,
             quote(manifest_.tensors[t].name));
      }
      check_shape(op_, shape, out_.tensors[t].dtype);
    }
  }

  void set_dimension_slots() {
    for (std::size_t d = 0; d < manifest_.rule.dimensions().size(); ++d) {
      const std::size_t slot = Manifest::slot_of_dimension(d);
      out_.scope.slots[slot] = out_.scope.slots[slot + 1] = out_.signature.dimensions[d].extent;
    }
  }

  const Manifest& manifest_;
  const std::string& op_;
  const Inputs& given_;
  const CallOptions& options_;
  Invocation& out_;
  std::vector<std::optional<DType>> types_;
};

}  // namespace

Invocation::Invocation(const Manifest& manifest, const Inputs& given, const CallOptions& options) {
  Binder(manifest, given, options, *this).bind();
}

}  // namespace shardmesh::kernels
