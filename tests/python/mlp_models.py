"""Saved MLP models with random weights, and their dense masked form in float64."""

import json
import math

import numpy as np
from containers import Tensor, floats, write_safetensors

CONFIG = {
    "model_type": "moekit_mlp",
    "input_size": 64,
    "hidden_size": 37,
    "output_size": 5,
    "hidden_layers": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "norm_topk_prob": False,
    "layer_norm_eps": 1e-5,
}


class Model:
    def __init__(self, dtype="F32", **changes):
        self.config = config = CONFIG | changes
        self.tensors, self.values = {}, {}
        self.dtype, self.random = dtype, np.random.default_rng(0)
        widths = [config["input_size"], *[config["hidden_size"]] * (config["hidden_layers"] + 1)]
        self.add("router", config["num_experts"], widths[0])
        for e in range(config["num_experts"]):
            for depth, inputs in enumerate(widths[:-1]):
                self.add(f"experts.{e}.linear.{depth}", widths[-1], inputs)
                self.add(f"experts.{e}.norm.{depth}", widths[-1])
            self.add(f"experts.{e}.linear.{len(widths) - 1}", config["output_size"], widths[-1])

    def add(self, stem, *shape):
        weight = self.random.normal(size=shape) / math.sqrt(math.prod(shape[1:]))
        for end, drawn in {".weight": weight, ".bias": self.random.normal(size=shape[0])}.items():
            pair = (
                (Tensor("F64", drawn), drawn) if self.dtype == "F64" else floats(drawn, self.dtype)
            )
            self.tensors[stem + end], self.values[stem + end] = pair

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        write_safetensors(folder / "model.safetensors", self.tensors)
        return folder

    def linear(self, stem, x):
        return x @ self.values[stem + ".weight"].T + self.values[stem + ".bias"]

    def gates(self, x):
        scores = np.exp(self.linear("router", x))
        least = np.sort(scores)[:, -self.config["num_experts_per_tok"], None]
        masked = scores * (scores >= least)
        return masked / (masked if self.config["norm_topk_prob"] else scores).sum(1, keepdims=True)

    def expert(self, stem, x):
        last = self.config["hidden_layers"] + 1
        for depth in range(last):
            x = self.linear(f"{stem}.linear.{depth}", x)
            x = x - x.mean(1, keepdims=True)
            x = x / np.sqrt(x.var(1, keepdims=True) + self.config["layer_norm_eps"])
            norm = f"{stem}.norm.{depth}"
            x = x * self.values[norm + ".weight"] + self.values[norm + ".bias"]
            x = x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
        return self.linear(f"{stem}.linear.{last}", x)

    def __call__(self, x):
        x = x.astype(np.float64)
        gates = self.gates(x).T
        return sum(gate[:, None] * self.expert(f"experts.{e}", x) for e, gate in enumerate(gates))
