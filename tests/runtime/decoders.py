"""Small decoders in ONNX, and the plain loop over their past and present that a session must match."""

import numpy as np
import onnxruntime

from tests.helpers import parse, random

HEADS, SIZE, VOCABULARY = 2, 8, 24
_SPLIT = "<int64[4] split = {0, 0, 2, 8}, int64[3] merge = {0, 0, 16}, int64[2] middle = {1, 2}> "


def _layer(n, x, mask):
    """Attention whose cache is two concats. Its keys are scaled after they are appended, as exporters write it."""
    return f"""
        q{n} = MatMul({x}, wq{n})  k{n} = MatMul({x}, wk{n})  v{n} = MatMul({x}, wv{n})
        qs{n} = Reshape(q{n}, split)  ks{n} = Reshape(k{n}, split)  vs{n} = Reshape(v{n}, split)
        qh{n} = Transpose<perm = [0, 2, 1, 3]>(qs{n})  kh{n} = Transpose<perm = [0, 2, 1, 3]>(ks{n})
        vh{n} = Transpose<perm = [0, 2, 1, 3]>(vs{n})
        keys{n} = Concat<axis = 2>(past_k{n}, kh{n})  values{n} = Concat<axis = 2>(past_v{n}, vh{n})
        scaled{n} = Mul(keys{n}, half)
        a{n} = Attention(qh{n}, scaled{n}, values{n}, {mask})
        at{n} = Transpose<perm = [0, 2, 1, 3]>(a{n})  am{n} = Reshape(at{n}, merge)  x{n} = Add({x}, am{n})"""


_CAUSAL = """
    past = Shape<start = 2, end = 3>(past_k0)  new = Shape<start = 1, end = 2>({ids})  p = Squeeze(past)
    s = Squeeze(new)  t = Add(p, s)  columns = Range(zero, t, one)  places = Range(p, t, one)
    rows = Unsqueeze(places, last)  causal = LessOrEqual(columns, rows)"""


def _weights(*names):
    matrices = {name: random(16, 16, seed=seed) / 4 for seed, name in enumerate(names)}
    numbers = {"zero": np.array(0), "one": np.array(1), "last": np.array([1]), "half": np.array(0.5, np.float32)}
    return matrices | numbers | {"table": random(VOCABULARY, 16), "head": random(16, VOCABULARY) / 4}


def _signature(layers, past="p"):
    names = [
        (f"past_{kind}{n}", f"{word}{n}") for n in range(layers) for kind, word in (("k", "keys"), ("v", "values"))
    ]
    inputs = ", ".join(f"float[b, {HEADS}, {past.format(name)}, {SIZE}] {name}" for name, _ in names)
    return inputs, ", ".join(present for _, present in names)


def causal_decoder(past="p"):
    """Two layers, with learnt positions and a mask for padding. With `past="{}_p"`, no two caches share a dim."""
    pasts, presents = _signature(2, past)
    text = f"""(int64[b, s] input_ids, int64[b, t] attention_mask, int64[b, s] position_ids, {pasts})
        => (logits, {presents}) {_SPLIT} {{
        words = Gather(table, input_ids)  where = Gather(positions, position_ids)  x = Add(words, where)
        {_CAUSAL.format(ids="input_ids")}
        seen = Cast<to = 9>(attention_mask)  padding = Unsqueeze(seen, middle)  mask = And(causal, padding)
        {_layer(0, "x", "mask")} {_layer(1, "x0", "mask")}
        logits = MatMul(x1, head) }}"""
    return parse(text, 23, positions=random(400, 16), **_weights("wq0", "wk0", "wv0", "wq1", "wk1", "wv1"))


def encoder_decoder():
    pasts, presents = _signature(1)
    text = f"""(float[b, n, 16] features, int64[b, n] attention_mask, int64[b, s] decoder_input_ids, {pasts})
        => (logits, {presents}) {_SPLIT} {{
        inner = MatMul(features, we)  encoded = Tanh(inner)  ck = MatMul(encoded, wck)  cv = MatMul(encoded, wcv)
        x = Gather(table, decoder_input_ids)  {_CAUSAL.format(ids="decoder_input_ids")}  {_layer(0, "x", "causal")}
        seen = Cast<to = 9>(attention_mask)  padding = Unsqueeze(seen, middle)
        queries = Unsqueeze(new, last)  wide = Concat<axis = 0>(new, last)  mask = Expand(padding, wide)
        crossed = Attention<q_num_heads = 2, kv_num_heads = 2>(x0, ck, cv, mask)
        both = Add(x0, crossed)  logits = MatMul(both, head) }}"""
    return parse(text, 23, **_weights("wq0", "wk0", "wv0", "we", "wck", "wcv"))


def tokens(batch, count, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, (batch, count))


def all_at_once(model, **feeds):
    """onnxruntime's logits for whole sequences, with an empty cache."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    batch = len(next(iter(feeds.values())))
    names = [each.name for each in session.get_inputs()]
    if "position_ids" in names:
        feeds.setdefault("attention_mask", np.ones_like(feeds["input_ids"]))
        feeds.setdefault("position_ids", np.maximum(feeds["attention_mask"].cumsum(1) - 1, 0))
    empty = np.zeros((batch, HEADS, 0, SIZE), np.float32)
    return session.run(["logits"], {name: feeds.get(name, empty) for name in names})[0]
