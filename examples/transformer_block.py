"""A small transformer block with dynamic batch and sequence dims, as an ONNX model and as plain numpy.

python examples/transformer_block.py block.onnx
"""

import math
import sys
from pathlib import Path

import numpy as np
import onnx

WIDTH, HEADS = 128, 4

_GRAPH = f"""
<ir_version: 10, opset_import: ["": 21]>
block (float[batch, seq, {WIDTH}] x, float[batch, seq] mask) => (float[batch, seq, {WIDTH}] y)
<int64[4] split = {{0, 0, {HEADS}, -1}}, int64[3] join = {{0, 0, -1}}, int64[2] middle = {{1, 2}},
 float scale = {{{1 / math.sqrt(WIDTH / HEADS)}}}>
{{
    q = MatMul(x, wq)  q_split = Reshape(q, split)  q_heads = Transpose<perm = [0, 2, 1, 3]>(q_split)
    k = MatMul(x, wk)  k_split = Reshape(k, split)  k_heads = Transpose<perm = [0, 2, 3, 1]>(k_split)
    v = MatMul(x, wv)  v_split = Reshape(v, split)  v_heads = Transpose<perm = [0, 2, 1, 3]>(v_split)
    scores = MatMul(q_heads, k_heads)
    scaled = Mul(scores, scale)
    key_mask = Unsqueeze(mask, middle)
    masked = Add(scaled, key_mask)
    attention = Softmax(masked)
    mixed = MatMul(attention, v_heads)
    by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)
    joined = Reshape(by_token, join)
    attended = MatMul(joined, wo)
    first_sum = Add(x, attended)
    h = LayerNormalization(first_sum, gain1, shift1)
    up = MatMul(h, w_up)
    biased = Add(up, b_up)
    active = Gelu(biased)
    down = MatMul(active, w_down)
    second_sum = Add(h, down)
    y = LayerNormalization(second_sum, gain2, shift2)
}}
"""


def make_weights(seed: int = 0) -> dict[str, np.ndarray]:
    shapes = dict.fromkeys(("wq", "wk", "wv", "wo"), (WIDTH, WIDTH))
    shapes |= {"w_up": (WIDTH, 4 * WIDTH), "w_down": (4 * WIDTH, WIDTH), "b_up": (4 * WIDTH,)}
    shapes |= dict.fromkeys(("gain1", "shift1", "gain2", "shift2"), (WIDTH,))
    random = np.random.default_rng(seed)
    return {
        name: (random.standard_normal(shape) / math.sqrt(shape[0]) + name.startswith("gain")).astype(np.float32)
        for name, shape in shapes.items()
    }


def make_model(seed: int = 0) -> onnx.ModelProto:
    model = onnx.parser.parse_model(_GRAPH)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in make_weights(seed).items()
    )
    return model


def make_feeds(batch: int, seq: int) -> dict[str, np.ndarray]:
    """Random tokens, with each sequence padded from a random length on."""
    random = np.random.default_rng([batch, seq])
    is_token = np.arange(seq) < random.integers(1, seq + 1, (batch, 1))
    return {
        "x": random.standard_normal((batch, seq, WIDTH), np.float32),
        "mask": np.where(is_token, 0, -np.inf).astype(np.float32),
    }


def evaluate_in_float64(feeds: dict[str, np.ndarray], seed: int = 0) -> np.ndarray:
    w, x = make_weights(seed), feeds["x"].astype(np.float64)

    def heads(values: np.ndarray) -> np.ndarray:
        return values.reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2)

    def normalize(values: np.ndarray, layer: int) -> np.ndarray:
        normal = (values - values.mean(-1, keepdims=True)) / np.sqrt(values.var(-1, keepdims=True) + 1e-5)
        return normal * w[f"gain{layer}"] + w[f"shift{layer}"]

    scores = heads(x @ w["wq"]) @ heads(x @ w["wk"]).swapaxes(2, 3) / math.sqrt(WIDTH / HEADS)
    weights = np.exp(scores + feeds["mask"][:, None, None])
    mixed = weights / weights.sum(-1, keepdims=True) @ heads(x @ w["wv"])
    h = normalize(x + mixed.swapaxes(1, 2).reshape(x.shape) @ w["wo"], 1)
    up = h @ w["w_up"] + w["b_up"]
    return normalize(h + (up * (1 + np.vectorize(math.erf)(up / math.sqrt(2))) / 2) @ w["w_down"], 2)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(make_model(), path)
