"""The models of `models.py`: as PyTorch modules, as ONNX files, and their inputs."""

from pathlib import Path

import numpy as np

NAMES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
    "gpt2": "openai-community/gpt2",
}
LAYERS, HEADS, HEAD_SIZE = 12, 12, 64  # Of GPT-2.
WORDS, GPT2_WORDS = 30000, 50257  # Fewer than any of them has; and the logits of one token.


def feeds(model: str, batch: int, length: int, past: int = 0) -> dict[str, np.ndarray]:
    """Rows after the first are padded."""
    random = np.random.default_rng(0)
    filled = np.append(past + length, random.integers(past + 1, past + length + 1, batch - 1))
    found = {
        "input_ids": random.integers(0, WORDS, (batch, length)),
        "attention_mask": (np.arange(past + length) < filled[:, None]).astype(np.int64),
    }
    if model != "gpt2":
        return found | {"token_type_ids": np.zeros((batch, length), np.int64)}
    cache = random.standard_normal((2 * LAYERS, batch, HEADS, past, HEAD_SIZE), np.float32)
    return found | {f"past{number}": values for number, values in enumerate(cache)}


def operations(model: str, batch: int, length: int, past: int = 0) -> int:
    """Floating-point operations in its matrix products, a causal model's hidden scores included."""
    layers, width = (6, 384) if model == "minilm" else (LAYERS, HEADS * HEAD_SIZE)
    logits = GPT2_WORDS * (model == "gpt2")
    return 2 * batch * length * width * (layers * (12 * width + 2 * (past + length)) + logits)


def module(model: str):
    """It takes the feeds in order."""
    import torch
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(NAMES[model], add_pooling_layer=False)

        def forward(self, *inputs):
            return (self.model(*inputs).last_hidden_state,)

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModelForCausalLM.from_pretrained(NAMES[model])

        def forward(self, tokens, mask, *past):
            cache = transformers.DynamicCache()
            for layer in range(LAYERS):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            positions = torch.arange(tokens.shape[1])[None] + past[0].shape[2]
            logits = self.model(tokens, attention_mask=mask, past_key_values=cache, position_ids=positions).logits
            return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    return (Decoder if model == "gpt2" else Encoder)().eval()


def export(model: str, path: Path) -> None:
    if model == "minilm":
        from huggingface_hub import hf_hub_download

        path.symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        return
    import torch

    inputs = feeds(model, 2, 3, 5 * (model == "gpt2"))
    axes = {
        name: {0: "batch_size", 2: "past"} if "past" in name else {0: "batch_size", 1: "sequence_length"}
        for name in inputs
    }
    if model == "gpt2":
        axes["attention_mask"][1] = "total"
    with torch.no_grad():
        arguments = tuple(map(torch.from_numpy, inputs.values()))
        torch.onnx.export(module(model), arguments, path, input_names=list(inputs), dynamic_axes=axes, dynamo=False)
