#include "shardmesh/pybind/rules.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh::python {
namespace {

Rule to_rule(py::handle pattern, py::handle target, const std::optional<Mesh>& mesh) {
  Rule rule{to_name(pattern, "Rules")};
  const std::string subject = "Rules: rule " + quote(rule.pattern);
  if (py::isinstance<py::str>(target)) {
    rule.target = std::string(py::str(target));
  } else if (py::isinstance<Layout>(target)) {
    rule.target = target.cast<Layout>();
  } else if (py::isinstance<py::list>(target) || py::isinstance<py::tuple>(target)) {
    if (!mesh) fail("{}: a list of splits needs a mesh; give one to Rules", subject);
    const py::list splits = py::list(py::tuple(py::reinterpret_borrow<py::object>(target)));
    rule.open = !splits.empty() && splits[splits.size() - 1].ptr() == Py_Ellipsis;
    if (rule.open) splits.attr("pop")();
    try {
      rule.target = py::type::of<Layout>()(splits, *mesh).cast<Layout>();
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_ValueError)) throw;
      fail("{}: {}", subject, std::string(py::str(error.value())));
    }
  } else {
    refuse_type(target, subject, "a Layout, its text, a list of splits, 'replicated' or 'skip'");
  }
  return rule;
}

Rules from_dict(py::handle given, const std::optional<Mesh>& mesh) {
  if (!py::hasattr(given, "keys")) {
    refuse_type(given, "Rules: rules", "a dict (see from_file and from_string)");
  }
  std::vector<Rule> rules;
  for (const py::handle key : given.attr("keys")()) rules.push_back(to_rule(key, given[key], mesh));
  return Rules(rules, mesh);
}

Rules from_file(const py::object& path, const std::optional<Mesh>& mesh) {
  const py::object file = py::module_::import("pathlib").attr("Path")(path);
  // The path may be that of the model itself, by mistake.
  if (file.attr("stat")().attr("st_size").cast<std::int64_t>() > limits::kTextBytes) {
    fail("Rules: {} is longer than the limit of {}", std::string(py::repr(py::str(file))),
         format_bytes(limits::kTextBytes));
  }
  const py::bytes content = file.attr("read_bytes")();
  return Rules::parse(std::string_view(content), mesh);
}

/// Keeps the order of `shaped`, whose values are shapes or have one.
py::dict layouts_for(std::string_view operation, const Rules& rules, py::handle shaped) {
  if (!py::hasattr(shaped, "keys")) {
    refuse_type(shaped, fmt::format("{}: what Rules apply to", operation), "a dict by name");
  }
  std::map<std::string, Dims> shapes;
  for (const py::handle key : shaped.attr("keys")()) {
    const py::object value = shaped[key];
    shapes[to_name(key, operation)] =
        to_dims(py::getattr(value, "shape", value), fmt::format("{}: a shape", operation));
  }
  const std::map<std::string, Layout> layouts = rules.apply(operation, shapes);
  py::dict result;
  for (const py::handle key : shaped.attr("keys")()) {
    const auto found = layouts.find(to_name(key, operation));
    if (found != layouts.end()) result[key] = found->second;
  }
  return result;
}

}  // namespace

std::string to_name(py::handle key, std::string_view what) {
  if (!py::isinstance<py::str>(key)) refuse_type(key, fmt::format("{}: a key", what), "a string");
  // A lone surrogate gets through to the check of names, which says what is wrong.
  return key.attr("encode")("utf-8", "surrogatepass").cast<std::string>();
}

std::pair<py::dict, py::dict> apply_rules(std::string_view operation, py::handle tensors,
                                          const Rules& rules) {
  const py::dict layouts = layouts_for(operation, rules, tensors);
  py::dict kept;
  for (const auto entry : layouts) kept[entry.first] = tensors[entry.first];
  return {kept, layouts};
}

void bind_rules(py::module_& module) {
  py::class_<Rules>(module, "Rules",
                    R"doc(
Gives tensors their layouts by name; the first pattern that matches decides.

A pattern matches a whole name. `*` is any text, dots included, `?` is any one character, and
`{q,k,v}` is any of those texts. Names that no rule matches are an error that lists them.

Three mistakes that would quietly give a tensor the wrong layout are refused: a regular
expression, null for a layout, and a rule that an earlier one plainly hides. The last happens
when a tool sorts the keys.
)doc")
      .def(py::init(&from_dict), "rules"_a, "mesh"_a = py::none())
      .def_static("from_file", &from_file, "path"_a, "mesh"_a = py::none(),
                  "Reads a JSON object from patterns to layouts.")
      .def_static("from_string", &Rules::parse, "text"_a, "mesh"_a = py::none(),
                  "Reads the text of such a file.")
      .def(
          "apply",
          [](const Rules& self, py::handle tensors) { return layouts_for("Rules", self, tensors); },
          "tensors"_a, "The layouts for a dict of tensors or shapes, but for those skipped.")
      .def(
          "unmatched",
          [](const Rules& self, py::handle names) {
            return self.unmatched(to_names(names, "Rules: names"));
          },
          "names"_a, "The names that no rule matches.")
      .def(
          "unused",
          [](const Rules& self, py::handle names) {
            return self.unused(to_names(names, "Rules: names"));
          },
          "names"_a, "The patterns that decide none of the names.");
}

}  // namespace shardmesh::python
