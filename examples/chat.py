"""Chat with a decoder. Each line that you type is a message, and the end of the input ends the chat.

cinn-ray warm hf://HuggingFaceTB/SmolLM2-135M-Instruct --db kernels.db
python examples/chat.py --db kernels.db
"""

import argparse
import sys

import numpy as np
from transformers import AutoTokenizer, TextStreamer

import cinn_ray


class Chat:
    """A conversation whose key-value cache lasts from turn to turn. The model is a name on the hub, or a folder."""

    def __init__(self, model, db):
        self.session = cinn_ray.load(model, db=db).session()
        name, _, revision = model.removeprefix("hf://").partition("@") if model.startswith("hf://") else (model, "", "")
        self.tokenizer = AutoTokenizer.from_pretrained(name, revision=revision or "main")
        self.messages, self.cached = [], []

    def answer(self, message, max_tokens):
        """Yield the tokens of the greedy answer."""
        self.messages.append({"role": "user", "content": message})
        prompt = self.tokenizer.apply_chat_template(self.messages, add_generation_prompt=True)["input_ids"]
        # The last answer's text may be split into other tokens than it came as, so only the common start is kept.
        while self.cached != prompt[:-1][: len(self.cached)]:
            self.cached.pop()
        self.session.truncate(len(self.cached))
        new, answer = prompt[len(self.cached) :], []
        while len(answer) < max_tokens:
            token = int(self.session.run({"input_ids": [new]})["logits"][0, -1].argmax())
            self.cached += new
            if token == self.tokenizer.eos_token_id:
                break
            new = [token]
            answer.append(token)
            yield token
        self.messages.append({"role": "assistant", "content": self.tokenizer.decode(answer)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--db", help="the kernel database")
    parser.add_argument("--max-tokens", type=int, default=256, help="the length of the longest answer")
    arguments = parser.parse_args()
    chat = Chat(arguments.model, arguments.db)
    printer = TextStreamer(chat.tokenizer)  # It holds back a character that spans several tokens.
    for line in sys.stdin:
        for token in chat.answer(line.strip(), arguments.max_tokens):
            printer.put(np.array([token]))
        printer.end()
