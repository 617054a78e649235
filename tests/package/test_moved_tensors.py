"""Objects that keep reading torch tensors follow them when their memory moves."""

from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing  # registers tensors with ForkingPickler
from tiny_models import assert_same_logits, logits_of, plain, save

import moekit
import moekit.transformers
from moekit import ops
from moekit.torch import MoE

SIZE, EXPERTS = 64, 4
RULE = moekit.Routing(EXPERTS, 2)
X = torch.linspace(-1, 1, 6 * SIZE).reshape(6, SIZE).sin()


def random_weights():
    torch.manual_seed(0)
    stacks = {name: torch.randn(EXPERTS, SIZE, SIZE) / 8 for name in ("gate", "up", "down")}
    return stacks | {"router": torch.randn(EXPERTS, SIZE)}


def clone_on_write(tensor):
    twin = torch._lazy_clone(tensor)
    tensor.neg_()  # which leaves the old memory to the twin
    twin.zero_()


def assign(tensor):
    tensor.data = tensor.data * 2


MOVES = {
    "share_memory_": torch.Tensor.share_memory_,
    "sent to a process": ForkingPickler.dumps,
    "copy on write": clone_on_write,
    "assigned data": assign,
    "set_": lambda tensor: tensor.set_(tensor * 2),
    "swapped": lambda tensor: torch.utils.swap_tensors(tensor, tensor * 2),
    "transposed": lambda tensor: tensor.transpose_(-1, -2) if tensor.ndim == 3 else None,
    "written": lambda tensor: tensor.mul_(2),
}
BORROWING = [{"trainable": True}, {"memory": "64K"}, {"precision": "reference"}]


def move_all(tensors, move=torch.Tensor.share_memory_):
    """Returns tensors that take up the freed memory, so that reading it gives wrong results."""
    for tensor in tensors:
        move(tensor)
    return [torch.full_like(tensor, 99) for tensor in tensors for _ in range(4)]


@pytest.mark.parametrize("options", BORROWING, ids=str)
@pytest.mark.parametrize("name", MOVES)
def test_a_layer_follows_its_tensors(name, options):
    weights = random_weights()
    layer = moekit.Layer(routing=RULE, **weights, **options)
    layer(X)
    _ = move_all(list(weights.values()), MOVES[name])
    copies = {name: tensor.clone() for name, tensor in weights.items()}
    assert torch.equal(layer(X), moekit.Layer(routing=RULE, **copies, **options)(X))


def test_a_packed_layer_keeps_the_weights_that_it_packed():
    weights = random_weights()
    layer = moekit.Layer(routing=RULE, **weights)
    wanted = layer(X)
    _ = move_all(list(weights.values()), assign)
    assert torch.equal(layer(X), wanted)


def test_every_part_of_a_matrix_is_followed():
    parts = {"scales": torch.rand(SIZE, 1), "bias": torch.rand(SIZE)}
    codes = torch.randint(-99, 99, (SIZE, SIZE), dtype=torch.int8)
    matrix = moekit.Matrix(codes, **parts)
    reference = moekit.Linear(matrix, precision="reference")
    layer = moekit.Layer(**dict.fromkeys(("gate", "up", "down"), (matrix,)), memory="1M")
    routes = torch.zeros(6, 1, dtype=torch.int32), torch.ones(6, 1)

    def results():
        dense = torch.from_numpy(ops.dequantize(matrix))
        return dense, moekit.Linear(matrix)(X), reference(X), layer.experts(X, *routes)

    wanted = results()
    for tensor in codes, *parts.values():
        _ = move_all([tensor])
        assert all(map(torch.equal, results(), wanted))


def test_a_residual_follows_its_tensors():
    shapes = {"norm": [SIZE], "down": [8, SIZE], "up": [SIZE, 8], "inject": [2, SIZE]}
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    residual = moekit.Residual.gated(2, **weights, epsilon=1e-6, precision="reference")
    wanted = residual.read(X)
    _ = move_all(list(weights.values()))
    assert all(map(torch.equal, residual.read(X), wanted))


def test_no_tensor_is_read_in_the_background():
    layer = moekit.Layer(routing=RULE, **random_weights(), memory="unlimited")
    layer.prefetch([1, 3])
    assert list(layer.resident()) == [1, 3]


def test_what_cannot_be_followed_is_refused():
    weights = random_weights()
    views = {name: tensor.numpy() for name, tensor in weights.items()}
    of_views, of_tensors = (
        moekit.Layer(routing=RULE, **each, trainable=True) for each in (views, weights)
    )
    of_tensors(X, tape=(tape := moekit.Tape()))
    weights["up"].share_memory_()
    for _ in range(2):
        with pytest.raises(ValueError, match="NumPy view of a tensor whose memory has moved"):
            of_views(X)
    with pytest.raises(ValueError, match="another layer's forward pass"):
        tape.backward(X)
    weights["up"].data = weights["up"].half()
    with pytest.raises(ValueError, match=r"from torch\.float32 \[4, 64, 64\] to torch\.float16"):
        of_tensors(X)
    weights["up"].data = torch.ones(EXPERTS, 8, SIZE)
    with pytest.raises(ValueError, match=r"to torch\.float32 \[4, 8, 64\]"):
        of_tensors(X)


def test_a_module_can_be_shared_between_forward_and_backward():
    module = MoE(SIZE, 32, RULE)
    wanted = torch.autograd.grad(module(X).sum(), list(module.parameters()))
    y = module(X)
    _ = move_all(list(module.parameters()))
    assert all(map(torch.equal, torch.autograd.grad(y.sum(), list(module.parameters())), wanted))


@pytest.mark.parametrize("kept", [0, 64])
def test_a_parameter_whose_storage_was_freed_is_refused(kept):
    module = MoE(SIZE, 32, RULE)
    module(X)
    module.up.untyped_storage().resize_(kept)
    with pytest.raises(ValueError, match=f"up needs 32768 bytes, but .* resized to {kept}"):
        module(X)


def test_transformers_experts_stay_in_shared_memory(tmp_path):
    wanted = plain(save(tmp_path, "olmoe"))
    model = plain(tmp_path, experts_implementation="moekit")
    logits_of(model)
    weight = model.share_memory().model.layers[0].mlp.experts.down_proj
    elsewhere = weight.detach().numpy()  # like another process, it writes without torch's knowing
    logits_of(model)
    assert weight.is_shared()
    elsewhere *= 2
    wanted.model.layers[0].mlp.experts.down_proj.data *= 2
    assert_same_logits(model, wanted)
