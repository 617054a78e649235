"""Forward-mode AD is refused, since dropping a tangent would give a wrong derivative."""

import pytest
import torch
from torch.autograd import forward_ad

import moekit
from moekit import ops
from moekit.torch import FrozenMoE, MoE, z_loss

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # from make_dual

RULE = moekit.Routing(4, 2)
ONES = torch.ones(4, 64)
IDS = torch.zeros(4, 1, dtype=torch.int32)
CALLS = {
    "layer": lambda layer, x: layer(x),
    "with a gradient": lambda layer, x: layer(x * torch.ones(1, requires_grad=True)),
    "route": lambda layer, x: layer.route(x),
    "routing weights": lambda layer, x: layer.experts(ONES, IDS, x[:, :1]),
    "routing": lambda layer, x: RULE(x[:, :4]),
    "linear": lambda layer, x: moekit.Linear(ONES)(x),
    "weights": lambda layer, x: moekit.Linear(x),
    "operation": lambda layer, x: ops.rms_norm(ONES, x[0], 1e-6),
    "loss": lambda layer, x: z_loss(x),
    "mlp": lambda layer, x: moekit.Mlp(64, 2)(x),
    "module": lambda layer, x: MoE(64, 8, RULE)(x),
    "frozen module": lambda layer, x: FrozenMoE(layer)(x),
    "parameter": lambda layer, x: torch.func.functional_call(MoE(64, 8, RULE), {"router": x}, ONES),
}


@pytest.mark.parametrize("grad_enabled", [True, False])
@pytest.mark.parametrize("name", CALLS)
def test_a_tangent_is_refused(layer, name, grad_enabled):
    with torch.set_grad_enabled(grad_enabled), forward_ad.dual_level():
        CALLS[name](layer, ONES)
        with pytest.raises(NotImplementedError, match=r"forward.mode AD"):
            CALLS[name](layer, forward_ad.make_dual(ONES.clone(), ONES))


def test_so_is_jvp(layer):
    with pytest.raises(NotImplementedError, match="forward-mode AD"):
        torch.func.jvp(layer, (ONES,), (ONES,))
