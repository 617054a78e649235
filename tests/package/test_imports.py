"""The package's modules import each other in one order."""

import ast

from support import ROOT

PACKAGE = ROOT / "python/moekit"
# A module may import only those that come before it.
MODULES = (
    # Old names beside the new ones, locks that survive a fork, and the keys that operators take.
    "_renamed _fork _keys "
    # The C structs, statuses and functions.
    "_structs _interrupts _errors _library "
    # Options, and the objects that they name.
    "_device _cache _cluster _device_cache _options _workspace "
    # Arrays and tensors on their way to C and back.
    "_torch _autograd _operators _call _gradients "
    # The caller's weights, and the lifetimes of C objects.
    "_borrowed _matrix _resource "
    # What works without a layer.
    "_norm _routing _resident _linear _mlp ops "
    # A layer, its backward pass and its residual.
    "_info _own_weights _layer_base _tape _layer_autograd _layer_operator _cuda _layer "
    "_residual "
    # Checkpoints, and their downloads for Python and for the command.
    "_families _hub _hub_command _packing _model "
    # The other ranks of a cluster.
    "_serve "
    # Trainable torch modules.
    "_in_place torch "
    # The releases of transformers that work.
    "transformers._versions "
    # What a model's experts compute.
    "transformers._interface transformers._activations transformers._twin "
    "transformers._comparison "
    # `experts_implementation="moekit"`.
    "transformers._changes transformers._outline transformers._implementation "
    # The experts that `from_pretrained` puts into a model.
    "transformers._discovery transformers._modules transformers._llama4 "
    "transformers._replacement "
    # Its other weights, and the loader.
    "transformers._stored transformers._dense transformers._ngrams transformers._methods "
    "transformers._counting transformers._adapters transformers._targets "
    "transformers._quantizer transformers._gguf transformers._placement transformers._loading "
    # Importance matrices from text.
    "transformers._imatrix "
    # The public names.
    "transformers.__init__ __init__ "
)
ORDER = MODULES.split()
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


def test_the_order_has_every_module_once():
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
