"""A decoder from its name in a job file to its tokens, against transformers' `generate`."""

import io
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import cinn_ray
from cinn_ray.submission.job_archive import pack, unpack
from cinn_ray.warming.job import make_job
from tests.frontends.hub.tiny_models import VOCABULARY, assert_close, make

CHAT = Path(__file__).parents[3] / "examples/chat.py"
WORDS = ["user", "[PAD]", "[END]", "assistant", *(f"w{number}" for number in range(4, VOCABULARY))]
# It keeps only the start of each answer, so that the chat has to cut its cache back.
TEMPLATE = "{% for it in messages %}{{ it.role }} {{ it.content.split()[:2] | join(' ') }} {% endfor %}assistant"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders") / "decoder"
    make("LlamaForCausalLM", tie_word_embeddings=False).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[PAD]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="[END]", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def generate(folder, count, **feeds):
    model = transformers.LlamaForCausalLM.from_pretrained(folder)
    feeds = {name: torch.tensor(values) for name, values in feeds.items()}
    return model.generate(**feeds, max_new_tokens=count, return_dict_in_generate=True, output_logits=True)


def test_a_padded_batch_has_the_logits_of_generate(folder):
    feeds = {"input_ids": [[1, 1, 7, 9], [5, 6, 7, 8]], "attention_mask": [[0, 0, 1, 1], [1, 1, 1, 1]]}
    expected = generate(folder, 5, **feeds)
    session = cinn_ray.load(folder, folder.with_name("kernels.db")).session()
    for at, logits in enumerate(expected.logits):
        assert_close(session.run(feeds)["logits"][:, -1], logits.numpy())
        feeds = {"input_ids": expected.sequences[:, 4 + at, None].numpy()}


def test_the_chat_example_answers_as_generate_does(folder, monkeypatch, capsys):
    tokenizer, messages, lines = transformers.AutoTokenizer.from_pretrained(folder), [], ["w7 w20", "w31", "w5 w5"]
    for line in lines:
        messages.append({"role": "user", "content": line})
        prompt = tokenizer.apply_chat_template(messages)["input_ids"]
        answer = generate(folder, 6, input_ids=[prompt]).sequences[0, len(prompt) :]
        messages.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})
    answers = [message["content"] for message in messages[1::2]]
    assert len(set(answers)) == len(lines) and len(answers[0].split()) > 3
    options = ["--model", str(folder), "--db", str(folder.with_name("kernels.db")), "--max-tokens", "6"]
    monkeypatch.setattr(sys, "argv", ["chat.py", *options])
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    capsys.readouterr()
    runpy.run_path(str(CHAT), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == answers


def test_a_name_in_a_job_file_travels_to_a_cluster_as_its_plan(folder, hub, tmp_path):
    (hub.root / "decoder").symlink_to(folder)
    (tmp_path / "job.toml").write_text('models = ["hf://org/decoder"]')
    assert pack(make_job(tmp_path / "job.toml", targets="cpu"), tmp_path, print) == (["hf://org/decoder"], [])
    (model,) = unpack(tmp_path).models
    assert model.label == "hf://org/decoder" and model.plan["session"]["caches"] == 2
