"""Tiny models of any architecture, whose tensors llama.cpp itself lists, and their graphs."""

import json
import os
import re
from dataclasses import dataclass

import gguf
import host
import numpy as np
from architectures import (
    ARCHITECTURES,
    COMMON,
    GROUPS,
    HIDDEN,
    IF_REQUIRED,
    KEPT,
    OPTIONAL,
    STATED,
    VOCABULARY,
)
from whole_models import finish

PROBE = os.environ.get("LLAMA_PROBE")


def write(path, architecture, keys, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        name, first = f"{architecture}.{key}", value[0] if isinstance(value, list) else value
        kind = (
            gguf.GGUFValueType.UINT32 if type(first) is int else gguf.GGUFValueType.get_type(first)
        )
        if isinstance(value, list):
            writer.add_key_value(name, value, gguf.GGUFValueType.ARRAY, kind)
        else:
            writer.add_key_value(name, value, kind)
    writer.add_tokenizer_model("test")
    writer.add_token_list([f"token {i}" for i in range(VOCABULARY)])
    writer.add_token_type_count(2)
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(np.float32))
    finish(writer)
    return path


def possible_tensors(folder, architecture, keys):
    """Their shapes, by name. Adds to `keys` those of IF_REQUIRED that llama.cpp asks for."""
    while True:
        path = write(folder / "keys.gguf", architecture, keys, {})
        done = host.run(PROBE, "tensors", path, plugin=None)
        missing = re.search(rf"key not found in model: {architecture}\.(\S+)", done.stderr)
        if not missing or missing[1] not in IF_REQUIRED.keys() - keys.keys():
            assert done.returncode == 0, done.stderr
            return {t["name"]: t["shape"] for t in map(json.loads, done.stdout.splitlines())}
        keys[missing[1]] = IF_REQUIRED[missing[1]]


def random_values(rng, name, shape):
    if re.search(r"ssm_a\b", name):  # a state must decay
        return -rng.uniform(0.5, 1.5, shape)
    if re.search(r"norm(_\w+)?\.weight|[._]scale$|rope_", name):
        return rng.uniform(0.5, 1.5, shape)
    if "exp_probs_b" in name or name.endswith(".bias"):
        return rng.normal(size=shape) / 8
    return rng.normal(size=shape) / (1 if "token_embd" in name else np.sqrt(shape[-1]))


def split_gate_and_up(tensors):
    halves = {}
    for name, values in tensors.items():
        if name.endswith("ffn_gate_up_exps.weight"):
            for half, part in zip(["gate", "up"], np.split(values, 2, axis=1), strict=True):
                halves[name.replace("gate_up", half)] = part
    return halves


def required_tensors(path, architecture, keys, tensors):
    """Leaves out each kind in OPTIONAL, unless llama.cpp then refuses to load the model."""
    kinds = [kind for kind in OPTIONAL if kind != KEPT.get(architecture)]
    while True:
        kept = {n: values for n, values in tensors.items() if not any(k in n for k in kinds)}
        kept |= split_gate_and_up(tensors) if "ffn_gate_up_exps" in kinds else {}
        done = host.run(PROBE, "load", write(path, architecture, keys, kept), plugin=None)
        if done.returncode == 0:
            return kept
        missing = [kind for kind in kinds if kind in done.stderr]
        assert missing, done.stderr
        kinds.remove(missing[0])


def probe(folder, architecture, variant):
    """A tiny model's file, the plain host's result for it, and the nodes that it computed."""
    stated = variant == "stated"
    keys = COMMON | (GROUPS if stated else {}) | ARCHITECTURES[architecture]
    keys |= STATED.get(architecture, {}) if stated else {}
    keys |= {"expert_used_count": 1} if variant == "top-1" else {}
    rng, path = np.random.default_rng(0), folder / "model.gguf"
    shapes = possible_tensors(folder, architecture, keys)
    tensors = {name: random_values(rng, name, shape) for name, shape in shapes.items()}
    if not stated:
        tensors = required_tensors(path, architecture, keys, tensors)
    result, nodes = plain_run(write(path, architecture, keys, tensors))

    # llama.cpp loads some tensors that it then passes over, and that no converter writes.
    used = {source for node in nodes for source in node.sources}
    optional = re.compile(r"scale$|ffn_(gate|up|down)\.")
    tensors = {n: values for n, values in tensors.items() if n in used or not optional.search(n)}
    return write(path, architecture, keys, tensors), result, nodes


@dataclass(eq=False)
class Node:
    name: str
    op: str
    sources: list  # of nodes, and of the names of weights and inputs
    values: np.ndarray | None

    def multiplies_by(self, suffix):
        return self.op.startswith("MUL_MAT") and str(self.sources[0]).endswith(suffix)

    def __repr__(self):
        return f"<{self.op}>"


def run(model, *arguments, plugin):
    output = model.with_name("states.bin")
    done = host.run(PROBE, "run", model, output, *arguments, plugin=plugin)
    assert done.returncode == 0, done.stderr
    states = np.fromfile(output, np.float32).reshape(17, -1)
    return host.Result(states, host.calls(done.stderr), done.stdout, done.stderr)


def plain_run(model):
    """The plain host's result, and the nodes that it computed, in order."""
    result = run(model, model.with_name("values.bin"), plugin=None)
    floats = np.fromfile(model.with_name("values.bin"), np.float32)
    nodes, by_address = [], {}
    for line in map(json.loads, result.output.splitlines()):
        values = None
        if "offset" in line:
            values = floats[line["offset"] // 4 :][: np.prod(line["shape"])].reshape(line["shape"])
        sources = [by_address.get(source, source) for source in line["sources"]]
        nodes.append(Node(line["name"], line["op"], sources, values))
        by_address[line["address"]] = nodes[-1]
    return result, nodes


def input_of(router):
    """What the router's matmul reads, but before a norm that has been made for it alone."""
    x = node = router.sources[1]
    while node.op in ("MUL", "SCALE") and not re.search(
        r"norm(_exps)?\.weight$", str(node.sources[-1])
    ):
        node = node.sources[0]
    return node.sources[0] if node.op == "RMS_NORM" else x


def output_of(x, later_nodes, number):
    """The last node that follows from the routed experts and, beside them, only from x and the
    layer's own weights."""
    own = re.compile(
        rf"blk\.{number}\.(ffn_(?!post_norm|post_conv|res)|exp_probs_b|pre_ffw_norm_2)"
    )
    inside, after_experts, output = {x}, set(), None
    for node in later_nodes:
        starts_residual = node.op in ("ADD", "SCALE") and x in node.sources
        if starts_residual or not all(s in inside or own.match(str(s)) for s in node.sources):
            continue
        inside.add(node)
        if node.multiplies_by("ffn_down_exps.weight") or after_experts.intersection(node.sources):
            after_experts.add(node)
            if node.op in ("ADD", "MUL", "MUL_MAT", "SCALE"):  # a bare norm is the next one's
                output = node
    return output


def layers_in(nodes):
    """Each MoE layer's input and output, [tokens, hidden], by its number."""
    pairs = {}
    for router in nodes:
        if not router.multiplies_by("ffn_gate_inp.weight"):
            continue
        number, x = int(router.sources[0].split(".")[1]), input_of(router)
        y = output_of(x, nodes[nodes.index(x) + 1 :], number)
        pairs.setdefault(number, []).append([node.values.reshape(-1, HIDDEN) for node in (x, y)])
    return {number: np.concatenate(found, axis=1) for number, found in pairs.items()}
