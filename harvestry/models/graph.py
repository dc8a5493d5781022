"""Builds an int8 ONNX graph of a BERT-shaped model from its weights, with no torch.

The graph takes one sequence. Activations are quantised by the range of the whole input, so in a batch a text's
result would depend on its companions; and one text already fills the matrix kernels, with no padding to pay for.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

Head = Literal["mean", "cls", "score"]
Array = NDArray[Any]
_FUSED = "com.microsoft"


def _quantise(matrix: Array, top: int) -> tuple[Array, Array]:
    """Each row as integers, and its scale."""
    scale = np.maximum(np.abs(matrix).max(axis=1), 1e-12) / top
    return np.rint(matrix / scale[:, None]).astype(np.int8), scale.astype(np.float32)


class _Graph:
    def __init__(self, weights: dict[str, Array], config: dict[str, Any]) -> None:
        self.weights = {k.removeprefix("bert.").removeprefix("roberta."): v for k, v in weights.items()}
        self.config = config
        self.nodes: list[Any] = []
        self.constants: list[TensorProto] = []

    def weight(self, name: str) -> Array:
        return self.weights[name].astype(np.float32, copy=False)

    def op(self, kind: str, *inputs: str | Array, **attributes: Any) -> str:
        names = []
        for value in inputs:
            if not isinstance(value, str):
                self.constants.append(numpy_helper.from_array(value, f"c{len(self.constants)}"))
            names.append(value if isinstance(value, str) else self.constants[-1].name)
        self.nodes.append(helper.make_node(kind, names, [f"n{len(self.nodes)}"], **attributes))
        return f"n{len(self.nodes) - 1}"

    def linear(self, x: str, name: str) -> str:
        # Seven bits: without VNNI, the products of eight can saturate the processor's 16-bit sums.
        matrix, scale = _quantise(self.weight(f"{name}.weight"), 63)
        return self.op("DynamicQuantizeMatMul", x, matrix.T, scale, "", self.weight(f"{name}.bias"), domain=_FUSED)

    def exact_linear(self, x: str, name: str) -> str:
        return self.op("Gemm", x, self.weight(f"{name}.weight"), self.weight(f"{name}.bias"), transB=1)

    def add_and_norm(self, x: str, y: str, name: str) -> str:
        scale, bias = self.weight(f"{name}.LayerNorm.weight"), self.weight(f"{name}.LayerNorm.bias")
        return self.op("LayerNormalization", self.op("Add", x, y), scale, bias, epsilon=self.config["layer_norm_eps"])

    def embeddings(self) -> str:
        table, scale = _quantise(self.weight("embeddings.word_embeddings.weight"), 127)
        rows = self.op("Cast", self.op("Gather", table, "ids"), to=TensorProto.FLOAT)
        words = self.op("Mul", rows, self.op("Gather", scale[:, None], "ids"))
        types = self.op("Gather", self.weight("embeddings.token_type_embeddings.weight"), "types")
        table = self.weight("embeddings.position_embeddings.weight")[first_position(self.config) :]
        positions = self.op("Slice", table, np.array([0]), self.op("Shape", "ids", start=1))
        return self.add_and_norm(self.op("Add", words, types), positions, "embeddings")

    def layer(self, x: str, number: int, first_only: bool) -> str:
        name = f"encoder.layer.{number}"
        key, value = (self.linear(x, f"{name}.attention.self.{kind}") for kind in ("key", "value"))
        if first_only:
            x = self.op("Gather", x, np.array([0]), axis=1)
        query, heads = self.linear(x, f"{name}.attention.self.query"), self.config["num_attention_heads"]
        attended = self.op("MultiHeadAttention", query, key, value, num_heads=heads, domain=_FUSED)
        x = self.add_and_norm(self.linear(attended, f"{name}.attention.output.dense"), x, f"{name}.attention.output")
        inner = self.op("FastGelu", self.linear(x, f"{name}.intermediate.dense"), domain=_FUSED)
        return self.add_and_norm(self.linear(inner, f"{name}.output.dense"), x, f"{name}.output")

    def score(self, x: str) -> str:
        bert = "pooler.dense.weight" in self.weights and "classifier.weight" in self.weights
        dense, out = ("pooler.dense", "classifier") if bert else ("classifier.dense", "classifier.out_proj")
        return self.exact_linear(self.op("Tanh", self.exact_linear(x, dense)), out)


def first_position(config: dict[str, Any]) -> int:
    return 0 if config["model_type"] == "bert" else int(config["pad_token_id"]) + 1


def build(weights: dict[str, Array], config: dict[str, Any], head: Head) -> bytes:
    graph = _Graph(weights, config)
    x, layers = graph.embeddings(), config["num_hidden_layers"]
    for number in range(layers):
        # Where only the first token is read, the last layer need not work out the others.
        x = graph.layer(x, number, first_only=head != "mean" and number == layers - 1)
    x = graph.op("ReduceMean", x, axes=[1], keepdims=0)
    if head == "score":
        x = graph.score(x)
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT32, [1, "tokens"]) for name in ("ids", "types")]
    output = helper.make_tensor_value_info(x, TensorProto.FLOAT, None)
    model = helper.make_model(
        helper.make_graph(graph.nodes, "bert", inputs, [output], graph.constants),
        ir_version=9,
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_FUSED, 1)],
    )
    return bytes(model.SerializeToString())
