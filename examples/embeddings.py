"""Embed sentences, and print how alike each is to the first.

cinn-ray warm hf://sentence-transformers/all-MiniLM-L6-v2 --db kernels.db
python examples/embeddings.py --db kernels.db "A cat sleeps." "The kitten is napping." "Prices fell."
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import cinn_ray

MAX_TOKENS = 256


class Embedder:
    """A text encoder with mean pooling. The model is a name on the hub, a folder, or a file beside tokenizer.json."""

    def __init__(self, model, db):
        self.model = cinn_ray.load(model, db=db)
        self.tokenizer = Tokenizer.from_file(tokenizer_file(model))
        self.tokenizer.enable_truncation(MAX_TOKENS)
        self.tokenizer.enable_padding()

    def __call__(self, sentences):
        """Return a vector of length 1 for each sentence."""
        encoded = self.tokenizer.encode_batch(sentences)
        feeds = {
            "input_ids": [each.ids for each in encoded],
            "attention_mask": [each.attention_mask for each in encoded],
            "token_type_ids": [each.type_ids for each in encoded],
        }
        outputs = self.model.run({name: feeds[name] for name in self.model.input_names})
        sums = np.einsum("bth,bt->bh", outputs[self.model.output_names[0]], np.float32(feeds["attention_mask"]))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def tokenizer_file(model):
    if model.startswith("hf://"):
        repository, _, revision = "/".join(model.removeprefix("hf://").split("/")[:2]).partition("@")
        return hf_hub_download(repository, "tokenizer.json", revision=revision or None)
    folder = Path(model) if Path(model).is_dir() else Path(model).parent
    return str(folder / "tokenizer.json")


def make_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="hf://sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--db", help="the kernel database")
    return parser


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("sentences", nargs="+")
    arguments = parser.parse_args()
    vectors = Embedder(arguments.model, arguments.db)(arguments.sentences)
    for sentence, similarity in zip(arguments.sentences, vectors @ vectors[0], strict=True):
        print(f"{similarity:6.3f}  {sentence}")
