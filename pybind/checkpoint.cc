// Saving, loading and converting checkpoints.

#include "shardmesh/checkpoint/checkpoint.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/pybind/rules.h"

namespace shardmesh::python {
namespace {

NamedViews to_named_views(py::handle values, std::string_view what) {
  if (!py::hasattr(values, "keys")) refuse_type(values, what, "a dict by name");
  NamedViews named;
  for (const py::handle key : values.attr("keys")()) {
    const std::string name = to_name(key, what);
    named.emplace(name, to_view(values[key], fmt::format("{}['{}']", what, name)));
  }
  return named;
}

std::string to_path(py::handle value, std::string_view what) {
  const py::module_ os = py::module_::import("os");
  if (!py::isinstance<py::str>(value) && !py::isinstance<py::bytes>(value) &&
      !py::isinstance(value, os.attr("PathLike"))) {
    refuse_type(value, what, "a path");
  }
  return os.attr("fsencode")(value).cast<std::string>();
}

/// They must not outlive `progress`.
CheckpointOptions to_options(py::handle dtype, py::handle stream, py::handle progress) {
  CheckpointOptions options{dtype.is_none() ? std::nullopt : std::optional(to_dtype(dtype)),
                            to_streams(stream), progress.is(py::bool_(true))};
  if (py::isinstance<py::bool_>(progress)) return options;
  if (PyCallable_Check(progress.ptr()) == 0) {
    refuse_type(progress, "progress", "True, False, or a function of (done, total)");
  }
  options.on_progress = [progress](std::int64_t done, std::int64_t total) {
    const HeldGil gil;
    progress(done, total);
  };
  return options;
}

void save_dict(py::handle directory, py::handle tensors, py::handle dtype, py::handle stream,
               py::handle progress) {
  const std::string path = to_path(directory, "save: directory");
  const NamedViews named = to_named_views(tensors, "save: tensors");
  const CheckpointOptions options = to_options(dtype, stream, progress);
  without_gil([&] { save(path, named, options); });
}

py::object load_dict(py::handle source, py::handle layouts, const py::object& out, py::handle dtype,
                     py::handle stream, py::handle progress) {
  const std::string path = to_path(source, "load: path");
  const CheckpointOptions options = to_options(dtype, stream, progress);
  if (layouts.is_none() == out.is_none()) {
    fail("load: give either layouts, as a dict or Rules, or the tensors to fill as out");
  }
  if (!out.is_none()) {
    const NamedViews outs = to_named_views(out, "load: out");
    without_gil([&] { load_into(path, outs, options); });
    return out;
  }
  if (py::isinstance<Rules>(layouts)) {
    const auto rules = layouts.cast<Rules>();
    return py::cast(without_gil([&] { return load(path, rules, options); }));
  }
  const NamedLayouts named = to_named<Layout>(layouts, "load: layouts", "a Layout");
  const NamedTensors tensors = without_gil([&] { return load(path, named, options); });
  py::dict result;
  for (const py::handle key : layouts.attr("keys")())
    result[key] = tensors.at(to_name(key, "load"));
  return result;
}

py::dict inspect(py::handle source) {
  const std::string path = to_path(source, "inspect_checkpoint: path");
  const CheckpointInfo info = without_gil([&] { return inspect_checkpoint(path); });
  const py::object record = py::module_::import("shardmesh._checkpoint").attr("TensorInfo");
  py::dict result;
  for (const auto& [key, tensor] : info.tensors) {
    result[py::str(key)] = record(to_tuple(tensor.shape), tensor.dtype_name);
  }
  return result;
}

std::vector<std::string> export_model(py::handle source, py::handle destination,
                                      const std::string& format, py::handle block,
                                      bool power_of_two, const std::optional<std::string>& recipe,
                                      py::handle precision, py::handle dtype,
                                      py::handle max_file_bytes, py::handle progress) {
  const std::string from = to_path(source, "export_quantized: path");
  const std::string to = to_path(destination, "export_quantized: destination");
  const std::int64_t most = to_integer(max_file_bytes, "export_quantized: max_file_bytes");
  const QuantizedOptions quantized =
      to_quantized_options("export_quantized", block, power_of_two, recipe, precision, py::none());
  const CheckpointOptions options = to_options(dtype, py::none(), progress);
  return without_gil([&] { return export_quantized(from, to, format, quantized, options, most); })
      .quantized;
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const CheckpointError& error) {
    py::set_error(py::module_::import("shardmesh._errors").attr("CheckpointError"), error.what());
  }
}

}  // namespace

void bind_checkpoint(py::module_& module) {
  py::register_local_exception_translator(translate);
  bind_rules(module);
  module.def("save", &save_dict, "directory"_a, "tensors"_a, py::kw_only(), "dtype"_a = py::none(),
             "stream"_a = py::none(), "progress"_a = true,
             "Replaces a folder's checkpoint with a dict of DTensors, or leaves it as it was.");
  module.def("load", &load_dict, "path"_a, "layouts"_a = py::none(), py::kw_only(),
             "out"_a = py::none(), "dtype"_a = py::none(), "stream"_a = py::none(),
             "progress"_a = true,
             "Reads a checkpoint, a safetensors file or a Hugging Face folder into any layouts.");
  module.def("inspect_checkpoint", &inspect, "path"_a, "Each tensor's shape and dtype, by name.");
  module.def(
      "verify_checkpoint",
      [](py::handle source, py::handle progress) {
        const std::string path = to_path(source, "verify_checkpoint: path");
        const CheckpointOptions options = to_options(py::none(), py::none(), progress);
        return without_gil([&] { return verify_checkpoint(path, options); });
      },
      "path"_a, py::kw_only(), "progress"_a = true,
      "Checks every checksum, and returns a message for each damaged file.");
  module.def(
      "reshard_checkpoint",
      [](py::handle source, py::handle directory, const Rules& rules, py::handle dtype,
         py::handle progress) {
        const std::string from = to_path(source, "reshard_checkpoint: path");
        const std::string to = to_path(directory, "reshard_checkpoint: directory");
        const CheckpointOptions options = to_options(dtype, py::none(), progress);
        without_gil([&] { reshard_checkpoint(from, to, rules, options); });
      },
      "path"_a, "directory"_a, "rules"_a, py::kw_only(), "dtype"_a = py::none(),
      "progress"_a = true, "Saves a copy that is cut as the rules say, using no device.");
  module.def(
      "export_safetensors",
      [](py::handle source, py::handle destination, py::handle dtype, py::handle max_file_bytes,
         py::handle progress) {
        const std::string from = to_path(source, "export_safetensors: path");
        const std::string to = to_path(destination, "export_safetensors: destination");
        const std::int64_t most = to_integer(max_file_bytes, "export_safetensors: max_file_bytes");
        const CheckpointOptions options = to_options(dtype, py::none(), progress);
        without_gil([&] { export_safetensors(from, to, options, most); });
      },
      "path"_a, "destination"_a, py::kw_only(), "dtype"_a = py::none(),
      "max_file_bytes"_a = kDefaultFileBytes, "progress"_a = true,
      "Merges a checkpoint into one .safetensors file, or into a Hugging Face folder.");
  module.def("export_quantized", &export_model, "path"_a, "destination"_a, "format"_a,
             py::kw_only(), "block"_a = py::none(), "power_of_two"_a = false,
             "recipe"_a = py::none(), "precision"_a = "float32", "dtype"_a = py::none(),
             "max_file_bytes"_a = kDefaultFileBytes, "progress"_a = true,
             "Writes a Hugging Face folder with quantised linear layers, and returns their names.");
}

}  // namespace shardmesh::python
