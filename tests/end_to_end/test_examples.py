"""The programs in examples/ that embed sentences, on a tiny model."""

import json
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tokenizers import Tokenizer, models, pre_tokenizers

from cinn_ray.scheduler.environment import ray_environment
from tests.helpers import EXHAUSTIVE, free_port, random, save

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = ["[PAD]", "a", "cat", "dog", "sleeps", "barks"]
SENTENCES = ["a cat sleeps", "dog", "a dog barks a cat sleeps"]
TABLE = random(len(WORDS), 8)
ENCODER = "(int64[b, t] input_ids, int64[b, t] attention_mask) => (states) { states = Gather(table, input_ids) }"

starts_ray = pytest.mark.skipif(not EXHAUSTIVE, reason="Ray Serve and Ray Data are slow to start.")


def expected(sentence):
    mean = TABLE[[WORDS.index(word) for word in sentence.split()]].mean(axis=0)
    return mean / np.linalg.norm(mean)


@pytest.fixture
def command(tmp_path, db):
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    options = "--model", save(tmp_path, ENCODER, table=TABLE), "--db", db
    return lambda name, *more: list(map(str, [sys.executable, EXAMPLES / name, *options, *more]))


@pytest.fixture
def on_loopback():
    """The environment for a new Ray of the test's own. Its sockets need a short path."""
    with tempfile.TemporaryDirectory(prefix="ray-") as home:
        yield ray_environment(Path(home), embedded=True) | {"RAY_ADDRESS": "local", "RAY_TMPDIR": home}


def test_embeddings_leave_out_the_padding(command):
    printed = subprocess.run(command("embeddings.py", *SENTENCES), check=True, capture_output=True, text=True).stdout
    similarities = [float(line.split()[0]) for line in printed.splitlines()]
    assert_allclose(similarities, [expected(each) @ expected(SENTENCES[0]) for each in SENTENCES], atol=6e-4)


@starts_ray
def test_ray_serve_answers_requests_that_come_together(command, on_loopback):
    pytest.importorskip("fastapi", reason="It needs the extra `examples`.")
    port = free_port()

    def ask(sentence):
        """Ask until the replica is up."""
        deadline = time.monotonic() + 300
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), direct.open(f"http://127.0.0.1:{port}", sentence.encode(), 60) as response:
                return json.load(response)
            time.sleep(0.5)
        pytest.fail("The server never answered.")

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command("ray_serve.py", "--port", port), env=on_loopback) as server:
        try:
            with ThreadPoolExecutor() as pool:
                assert_allclose(list(pool.map(ask, SENTENCES)), list(map(expected, SENTENCES)), atol=1e-6)
        finally:
            server.send_signal(signal.SIGINT)


@starts_ray
def test_ray_data_writes_each_lines_embedding(command, on_loopback, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet", reason="It needs the extra `examples`.")
    (tmp_path / "lines.txt").write_text("\n".join(SENTENCES))
    subprocess.run(command("ray_data.py", tmp_path / "lines.txt", tmp_path / "out"), env=on_loopback, check=True)
    rows = parquet.read_table(tmp_path / "out").to_pylist()
    assert sorted(row["text"] for row in rows) == sorted(SENTENCES)
    for row in rows:
        assert_allclose(row["embedding"], expected(row["text"]), atol=1e-6)
