// Python's nested state, to and from a State.

#include "shardmesh/pybind/state.h"

#include <pybind11/complex.h>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/device/device.h"
#include "shardmesh/pybind/rules.h"

namespace shardmesh::python {
namespace {

bool is_view(py::handle value) {
  return py::isinstance<DTensor>(value) || py::isinstance<View>(value) ||
         py::isinstance<Quantized>(value);
}

bool is_mapping(py::handle value) { return py::hasattr(value, "keys"); }

State to_number(py::handle integer) {
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
  if (overflow == 0) return value;
  return State::BigInteger{
      py::module_::import("builtins").attr("hex")(integer).cast<std::string>()};
}

State::Array to_array(py::handle value, std::string_view what) {
  using Origin = State::Array::Origin;
  const Tensor given = to_tensor(value, {}, what);
  const Tensor dense = without_gil([&] { return default_device().copy(given, Memory::host()); });
  const char* data = static_cast<const char*>(dense.data());
  return {dense.dtype(),
          dense.shape(),
          {data, data + dense.num_bytes()},
          static_cast<Origin>(checkpoint_helper("origin_of")(value).cast<int>())};
}

class Importer {
 public:
  Importer(std::string_view what, Leaves leaves) : what_(what), leaves_(leaves) {}

  State convert(py::handle value) {
    if (leaves_ == Leaves::kViews ? is_view(value) : py::isinstance<Layout>(value))
      return leaves_ == Leaves::kViews ? State(to_view(value, what_)) : State(value.cast<Layout>());
    if (value.is_none()) return {};
    if (py::isinstance<py::str>(value)) return to_name(value, what_);
    if (py::isinstance<py::bytes>(value) || py::isinstance<py::bytearray>(value))
      return State::Bytes{value.cast<std::string>()};
    if (py::isinstance(value, numpy_scalar_)) return to_array(value, where());
    if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
    if (py::isinstance<py::int_>(value)) return to_number(value);
    if (py::isinstance<py::float_>(value)) return value.cast<double>();
    if (PyComplex_Check(value.ptr())) return value.cast<std::complex<double>>();
    if (py::isinstance<py::list>(value)) return items(value);
    if (py::isinstance<py::tuple>(value)) return State::Tuple{items(value)};
    if (is_mapping(value)) return entries(value);
    if (py::isinstance(value, per_rank_)) {
      const bool outer = std::exchange(in_per_rank_, true);
      State own = item(py::none(), value.attr("value"));
      in_per_rank_ = outer;
      return State::PerRank(std::move(own));
    }
    if (in_per_rank_ && py::hasattr(value, "__dlpack__")) return to_array(value, where());
    refuse_type(
        value, where(),
        fmt::format("{}, a number, text, bytes, None, a PerRank (which may hold arrays), or "
                    "a dict, list or tuple of these",
                    leaves_ == Leaves::kViews ? "a DTensor (see distribute and pack), a View"
                                              : "a Layout"));
  }

 private:
  std::string where() const {
    std::string text = what_;
    for (const py::object& key : keys_)
      text += key.is_none() ? ".value" : fmt::format("[{}]", py::repr(key).cast<std::string>());
    return text;
  }

  State item(py::object key, py::handle value) {
    if (std::ssize(keys_) == limits::kStateDepth)
      fail("{} is nested over {} deep, or contains itself; flatten it", what_, keys_.size());
    keys_.push_back(std::move(key));
    State state = convert(value);
    keys_.pop_back();
    return state;
  }

  State::List items(py::handle sequence) {
    State::List list;
    for (const py::handle value : sequence) list.push_back(item(py::int_(list.size()), value));
    return list;
  }

  State::Dict entries(py::handle mapping) {
    State::Dict dict;
    for (const py::handle handle : mapping.attr("keys")()) {
      const auto key = py::reinterpret_borrow<py::object>(handle);
      State name = keys_.empty() ? State(to_name(key, what_)) : item(key, key);
      dict.push_back({std::move(name), item(key, py::object(mapping[key]))});
    }
    return dict;
  }

  std::string what_;
  Leaves leaves_;
  py::object per_rank_ = checkpoint_helper("PerRank");
  py::object numpy_scalar_ = py::module_::import("numpy").attr("generic");
  std::vector<py::object> keys_;  // That lead to the value in hand.
  bool in_per_rank_ = false;
};

struct Exporter {
  py::handle given;    // Null where the state has something new.
  py::handle updated;  // As `like` takes it.

  py::object convert(const State& state, py::handle before) const {
    return std::visit(Exporter{before, updated}, state.content());
  }

  template <class Number>
  py::object operator()(const Number& number) const {
    return py::cast(number);
  }
  py::object operator()(const State::BigInteger& big) const {
    return py::type::of(py::int_())(big.hexadecimal, 16);
  }
  py::object operator()(const std::string& text) const {
    return py::bytes(text).attr("decode")("utf-8", "surrogatepass");
  }
  py::object operator()(const State::Bytes& bytes) const { return py::bytes(bytes.data); }
  py::object operator()(const State::Array& array) const {
    return checkpoint_helper("make_array")(static_cast<int>(array.origin), name(array.dtype),
                                           to_tuple(array.shape), py::bytearray(array.data));
  }
  py::object operator()(const State::PerRank& own) const {
    return checkpoint_helper("PerRank")(convert(own.value(), {}));
  }
  py::object operator()(const View& view) const {
    if (given && is_view(given)) return py::reinterpret_borrow<py::object>(given);
    return py::cast(view.tensors()[0]);
  }
  /// The checkpoint lacks its tensor.
  py::object operator()(const Layout& /*layout*/) const { return py::none(); }
  py::object operator()(const State::List& list) const { return sequence(items(list)); }
  py::object operator()(const State::Tuple& tuple) const {
    return sequence(py::tuple(items(tuple.items)));
  }
  py::object operator()(const State::Dict& entries) const {
    const bool has_keys = given && is_mapping(given);
    py::dict dict;
    for (const State::Entry& entry : entries) {
      if (entry.value.get_if<Layout>() != nullptr) continue;
      const py::object key = convert(entry.key, {});
      const py::object before = has_keys && given.contains(key) ? given[key] : py::object();
      dict[key] = convert(entry.value, before);
    }
    return has_keys ? checkpoint_helper("like")(given, dict, updated) : py::object(dict);
  }

  py::list items(const State::List& list) const {
    const std::size_t known = given && is_list(given) ? py::len(given) : 0;
    py::list result;
    for (std::size_t i = 0; i < list.size(); ++i)
      result.append(convert(list[i], i < known ? given[py::int_(i)] : py::object()));
    return result;
  }
  py::object sequence(const py::object& made) const {
    return given && is_list(given) ? checkpoint_helper("like")(given, made, updated) : made;
  }
};

}  // namespace

py::object checkpoint_helper(const char* name) {
  return py::module_::import("shardmesh._checkpoint").attr(name);
}

State to_state(py::handle nested, std::string_view what, Leaves leaves) {
  if (!is_mapping(nested) && !is_list(nested))
    refuse_type(nested, what, "a dict by name, a list or a tuple");
  return Importer(what, leaves).convert(nested);
}

py::object from_state(const State& state, py::handle given, bool in_place) {
  const py::object updated = in_place ? py::object(py::dict()) : py::none();
  return Exporter{given, updated}.convert(state, given);
}

}  // namespace shardmesh::python
