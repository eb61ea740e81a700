"""Settings of the manual's site, which scripts/manual builds."""

import ast
import re
from typing import Any

import shardmesh

project = "shardmesh"
release = shardmesh.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinxcontrib.programoutput",
]
html_theme = "furo"
html_show_copyright = False
highlight_language = "text"
default_role = "literal"
myst_heading_anchors = 3
# A sample that leaves entries out is not JSON to the highlighter.
suppress_warnings = ["misc.highlighting_failure"]

add_module_names = False
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_typehints = "none"
napoleon_use_param = False

# pybind11 writes signatures into docstrings, and numbers those of an overloaded function.
SIGNATURE = re.compile(r"(?:\d+\. )?\w+(\(.*\)) -> .*")


def without_types(parameters: str) -> str:
    """pybind11 states most arguments as `object`, since the library checks them itself."""
    source = re.sub(r"<[^<>]*>|\w+(::\w+)+", "...", parameters)
    function = ast.parse(f"def f{source}: ...").body[0]
    assert isinstance(function, ast.FunctionDef)
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            node.annotation = None
    function.args.args = [each for each in function.args.args if each.arg != "self"]
    return f"({ast.unparse(function.args)})"


def tidy_signature(
    _: Any, kind: str, name: str, value: Any, options: Any, parameters: str, result: str
) -> tuple[str, str] | None:
    if not parameters or not SIGNATURE.match(getattr(value, "__doc__", None) or ""):
        return None
    return without_types(parameters), ""


def tidy_docstring(
    _: Any, kind: str, name: str, value: Any, options: Any, lines: list[str]
) -> None:
    """Shows overloads and bound constructors as calls, and names the bases of errors."""
    if kind == "class":
        constructors = (value.__init__.__doc__ or "").splitlines()
        for line in filter(SIGNATURE.fullmatch, reversed(constructors)):
            lines[:0] = [line, ""]
    if kind == "exception":
        lines += ["", f"Derives from {' and '.join(f'`{b.__name__}`' for b in value.__bases__)}."]
    for index, line in enumerate(lines):
        if line == "Overloaded function." or "(*args, **kwargs)" in line:
            lines[index] = ""
        elif match := SIGNATURE.fullmatch(line):
            lines[index] = f"``{name.rpartition('.')[2]}{without_types(match[1])}``"


def setup(app: Any) -> None:
    app.connect("autodoc-process-signature", tidy_signature)
    app.connect("autodoc-process-docstring", tidy_docstring, priority=100)
