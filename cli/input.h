#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardmesh/cli/command.h"
#include "shardmesh/core/error.h"
#include "shardmesh/notation/notation.h"

/// Reading what the commands are given. A value may be "-" for standard input, or "@FILE".
namespace shardmesh::cli {

/// A ParseError that keeps its text, so that the fault can be pointed at.
class TextError : public ParseError {
 public:
  /// `subject` names the text, as in "--shape".
  TextError(const std::string& subject, std::string text, const ParseError& error)
      : ParseError(subject + ": " + error.cause(), error.cause(), error.offset()),
        text_(std::move(text)) {}

  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

/// The value itself, or the bytes that it refers to.
std::string load(const std::string& value);

/// Returns `read(text)`, and turns a ParseError from it into a TextError.
template <class Read>
auto located(const std::string& subject, const std::string& text, Read read) {
  try {
    return read(text);
  } catch (const ParseError& error) {
    throw TextError(subject, tidy(text), error);
  }
}

Mesh mesh_argument(const Arguments& arguments, const std::string& name);
Dims shape_argument(const Arguments& arguments, const std::string& name);
std::int64_t bytes_argument(const Arguments& arguments, const std::string& name);

/// `own`, and then the options that say what a notation leaves unsaid.
std::vector<Parameter> with_context_parameters(std::vector<Parameter> own);
/// From those options and "--shape". Its notes go to the console.
NotationContext context_argument(const Arguments& arguments, const Console& console);

/// Reads `text`, which is the loaded argument `subject`.
Layout layout_from(const std::string& subject, const std::string& text,
                   const NotationContext& context);

/// For a command that takes one layout: also checks it against the context's shape, and says so if
/// it makes no use of the context's mesh.
Layout sole_layout(const std::string& text, const NotationContext& context);
Mesh sole_mesh(const std::string& text);

/// Replaces the file only once all of `content` is written. "-" is standard output.
void write_file(const std::string& path, std::string_view content);

}  // namespace shardmesh::cli
