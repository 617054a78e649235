"""The package's modules import each other in the order that docs/python.md states."""

import ast
import re

from support import ROOT

PACKAGE = ROOT / "python/moekit"
TABLE = (ROOT / "docs/python.md").read_text().partition("| Modules | Job |")[2]
ORDER = re.findall(r"`([\w.]+)`", "".join(re.findall(r"^\|[^|]+\|", TABLE, re.M)))
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text()
    for path in PACKAGE.rglob("*.py")
}


def module_that_defines(parts):
    """For a dotted name below moekit, which may end in a function or a class."""
    candidates = ".".join(parts), ".".join([*parts, "__init__"])
    return next(filter(SOURCES.__contains__, candidates), None) or module_that_defines(parts[:-1])


def imported(module, source):
    """Every import counts, including those inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(source)):
        prefix = []
        if isinstance(node, ast.ImportFrom):
            prefix = ["moekit", *module.split(".")][: -node.level] if node.level else []
            prefix += node.module.split(".") if node.module else []
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            top, *parts = *prefix, *alias.name.split(".")
            if top == "moekit":
                yield module_that_defines(parts)


def test_the_table_lists_every_module_once():
    assert sorted(ORDER) == sorted(SOURCES)


def test_a_module_imports_only_those_before_it():
    upward = [
        f"{module} imports {other}"
        for module, source in SOURCES.items()
        for other in imported(module, source)
        if ORDER.index(other) >= ORDER.index(module)
    ]
    assert not upward


def test_every_form_of_import_is_seen():
    source = (
        "import torch, moekit.ops\n"
        "from .. import Layer, _cuda\n"
        "if TYPE_CHECKING: from .._model import Model\n"
        "def later(): from . import _stored\n"
    )
    wanted = {"ops", "__init__", "_cuda", "_model", "transformers._stored"}
    assert set(imported("transformers._dense", source)) == wanted
