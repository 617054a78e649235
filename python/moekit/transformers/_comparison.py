"""Works out what an experts module computes, and compares moekit with the module's own forward."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from .._errors import UnsupportedError
from .._in_place import matrices
from .._layer import Layer
from .._layer_autograd import Tensors
from . import _activations, _interface, _twin

_SCALES = (2.0**-12, 2.0**-6, 2.0**-3, 0.25, 0.5, 2.0, 16.0, 1024.0)  # each of two tokens' inputs
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Findings:
    sizes: tuple[int, int, int]  # experts, their inputs and their intermediate size
    keywords: _activations.Keywords
    activation: _activations.Function  # the module's own


# Kept outside the modules, so that a module can still be copied, pickled and saved.
_known: WeakKeyDictionary[nn.Module, tuple[object, Findings]] = WeakKeyDictionary()


def refusal(experts: nn.Module, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"moekit does not run {_interface.class_of(experts).__name__}: {reason}"
    )


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """Undoes the caller's settings. oneDNN may have been allowed to multiply in bfloat16."""
    no_onednn = torch.backends.mkldnn.flags(False, None, None, None)
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False), no_onednn:
        yield


def identify(experts: Any, activation: _activations.Function, gated: bool) -> dict[str, Any]:
    if keywords := _activations.identify(activation, gated):
        return keywords
    parts = ", ".join(type(child).__name__ for child in experts.children())
    named = f" ({parts})" if parts else ""
    raise refusal(experts, f"its activation{named} is none of moekit's, with any limit or cap")


def _compare(experts: Any, parameters: Tensors, findings: Findings) -> None:
    rng, (count, hidden, width) = np.random.default_rng(0), findings.sizes
    inputs = {"gate_up_proj": hidden, "up_proj": hidden, "down_proj": width}
    made = {name: _twin.stack(rng, t.shape, inputs.get(name, 1)) for name, t in parameters.items()}
    twin = _twin.twin_of(experts, made, lambda shape: 1 + _twin.integers(rng, *shape) / 16)

    # A few experts are enough, and at a large model's sizes all would take seconds.
    used, tokens = sorted({0, count // 3, count // 2, count - 1}), 2 * len(_SCALES)
    places = torch.from_numpy(rng.random((tokens, len(used))).argsort()[:, :3].copy())
    ids, weights = torch.tensor(used)[places], 0.75 + _twin.integers(rng, *places.shape) / 16
    scales = torch.tensor(_SCALES, dtype=torch.float32).repeat_interleave(2)
    x = _twin.integers(rng, tokens, hidden) * scales[:, None]

    views: Any = {name: [t[e] for e in used] for name, t in _interface.split(twin, made).items()}
    layer = Layer(**matrices(views), **findings.keywords, precision="f32", trainable=True)

    def run(rows: Tensor, chosen: Tensor, factors: Tensor) -> Tensor:
        return layer.experts(rows, torch.searchsorted(torch.tensor(used), chosen), factors)

    got = _interface.with_output_norm(twin, run, x, ids, weights)
    wanted = type(twin).forward(twin, x, ids, weights)
    if wanted.shape != got.shape:
        raise refusal(experts, f"its forward turns {list(x.shape)} into {list(wanted.shape)}")
    sizes, errors = (
        t.double().reshape(len(_SCALES), -1).norm(dim=1) for t in (wanted, got - wanted)
    )
    for scale, size, error in zip(_SCALES, sizes, errors, strict=True):
        if not error <= _TOLERANCE * size:
            raise refusal(
                experts,
                f"its forward is not a weighted sum of experts with {findings.keywords}; on inputs "
                f"up to {8 * scale:g} the two differ by {error / size:.2%}",
            )


def _examine(experts: Any, parameters: Tensors) -> Findings:
    shapes = {name: torch.empty(each.shape, device="meta") for name, each in parameters.items()}
    count, hidden, width = _interface.split(experts, shapes)["down"].shape
    # With NaN for every weight, an activation that has learned constants matches nothing.
    blank = _twin.twin_of(experts, shapes, lambda shape: torch.tensor(torch.nan).expand(shape))
    activation = _activations.elementwise(partial(_interface.activate, blank), width)
    keywords = identify(experts, activation, experts.has_gate)
    findings = Findings((count, hidden, width), keywords, activation)
    _compare(experts, parameters, findings)
    return findings


def examine(experts: nn.Module, parameters: Tensors) -> Findings:
    """Refuses a module that moekit would not compute rightly. Layers that are alike are compared
    once, and a module is compared again when its attributes have changed."""
    settings = _twin.settings_of(experts), [each.shape for each in parameters.values()]
    if (known := _known.get(experts)) is None or known[0] != settings:
        known = next((each for each in list(_known.values()) if each[0] == settings), None)
        try:
            with in_float32():
                known = _known[experts] = known or (settings, _examine(experts, parameters))
        except UnsupportedError:
            raise
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise refusal(experts, f"trying it on a few tokens failed with {error!r}") from error
    return known[1]
