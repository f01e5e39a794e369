"""Time a decoder's first token in a new process, under cinn-ray and under transformers.

    python first_token.py [MODEL] [--db FILE] [--trials N] [--rounds N] [--json FILE]

MODEL is a name on the Hugging Face hub. It is warmed first, unless the database can serve it already.

The clock starts before Python does, and stops when the token is text. So it covers the imports, the tokenizer, loading
the weights and the prompt. Both engines compute in float32, read their files from the page cache, and ask the hub for
nothing. They take turns, each figure is the least of its rounds, and their tokens must be the same.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

import cinn_ray
from cinn_ray.errors import MissError

PROMPT = "The capital of France is"
_OURS = """
import cinn_ray, tokenizers
tokenizer = tokenizers.Tokenizer.from_file({tokenizer!r})
session = cinn_ray.load("hf://{name}", {db!r}, on_miss="error").session()
logits = session.run({{"input_ids": [tokenizer.encode({prompt!r}).ids]}})["logits"]
print(repr(tokenizer.decode([logits[0, -1].argmax()])), flush=True)
"""
_THEIRS = """
import torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({name!r})
model = transformers.AutoModelForCausalLM.from_pretrained({name!r}, dtype=torch.float32)
with torch.inference_mode():
    logits = model(**tokenizer({prompt!r}, return_tensors="pt")).logits
print(repr(tokenizer.decode([logits[0, -1].argmax()])), flush=True)
"""
PROGRAMS = {"cinn-ray": _OURS, "transformers": _THEIRS}


def first_token(program: str) -> tuple[float, str]:
    """Return the seconds until a new process prints its token, and the token."""
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", program], env=os.environ | quiet, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout
        token = process.stdout.readline().strip()
        seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit(f"This program failed:\n{program}")
    return seconds, token


def prepare(name: str, db: Path, trials: int | None) -> None:
    snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"])
    for folder in ("", "scheduler", "storage"):  # pip compiles a package, as it has the peers. Two folders are links.
        compileall.compile_dir(Path(cinn_ray.__file__).parent / folder, quiet=1)
    try:
        cinn_ray.load(f"hf://{name}", db, on_miss="error")
    except MissError:
        cinn_ray.warm(f"hf://{name}", db=db, trials=trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--db", type=Path, default=Path("build/bench/first_token.db"))
    parser.add_argument("--trials", type=int, help="For warming. The default is that of `cinn-ray warm`.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path)
    given = parser.parse_args()
    given.db.parent.mkdir(parents=True, exist_ok=True)
    prepare(given.model, given.db, given.trials)
    tokenizer = hf_hub_download(given.model, "tokenizer.json")
    blanks = {"name": given.model, "db": str(given.db), "tokenizer": tokenizer, "prompt": PROMPT}
    turns = [
        {engine: first_token(program.format(**blanks)) for engine, program in PROGRAMS.items()}
        for _ in range(given.rounds)
    ]
    if len({token for turn in turns for _, token in turn.values()}) > 1:
        sys.exit(f"The tokens differ: {turns}")
    seconds = {engine: min(turn[engine][0] for turn in turns) for engine in PROGRAMS}
    ours, theirs = seconds.values()
    print("| Model | cinn-ray, s | transformers, s | Sooner |\n|---|---|---|---|")
    print(f"| {given.model} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f}x |")
    if given.json:
        given.json.write_text(json.dumps(seconds, indent=1))


if __name__ == "__main__":
    main()
