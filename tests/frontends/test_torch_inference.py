"""Whole models without gradients under `torch.compile`: one part each, half types, and transformers' own loops."""

import math
import weakref
from functools import partial

import numpy as np
import pytest

from tests.frontends.test_torch import exhaustive, python


@pytest.fixture
def plans(monkeypatch):
    """The plans of the parts that are loaded."""
    from cinn_ray.planning.planner import plan_model
    from cinn_ray.torch_compile import running

    found, load = [], running.load
    monkeypatch.setattr(running, "load", lambda part, **rest: found.append(plan_model(part)) or load(part, **rest))
    return found


def test_autocast_rounds_weights_once_and_merges_projections(torch, compiled, stats, plans):
    layers = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(3))

    def model(x):
        q, k, v = (layer(x).unflatten(-1, (2, 8)).transpose(1, 2) for layer in layers)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    x = torch.randn(2, 5, 16)
    with torch.no_grad():
        exact = model(x)
        with torch.autocast("cpu"):
            got = compiled(model)(x)
    assert (got.dtype, stats.parts, stats.left) == (torch.bfloat16, 1, {})
    torch.testing.assert_close(got.float(), exact, rtol=0, atol=2 * torch.finfo(got.dtype).eps)
    buffers = plans[0].plan["buffers"]
    assert [(it["dtype"], len(it["parts"])) for it in buffers if it["kind"] == "matrix"] == [("bfloat16", 3)]
    assert len(plans[0].plan["steps"]) == 2


def test_a_square_picture_of_any_size_takes_one_part(torch, compiled, stats, without_kernels, plans):
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, padding=1)).double().eval()
    ours = compiled(model, dynamic=True)
    for size in (9, 12):
        with torch.no_grad():
            x = torch.randn(3, 2, size, size, dtype=torch.float64)
            torch.testing.assert_close(ours(x), model(x), check_stride=True)
    assert (stats.parts, stats.left, stats.eager_calls) == (1, {}, 0)
    assert not any("-d" in group.unsplit.info.summary for group in plans[0].groups)


@pytest.mark.parametrize("spelling", ["tril", *(pytest.param(it, marks=exhaustive) for it in ("triu", "arange"))])
def test_a_causal_mask_by_hand_skips_the_hidden_blocks(torch, compiled, monkeypatch, db, spelling):
    from cinn_ray.lowering.contraction.masks import KeyBounds

    def model(q, k, v):
        size = q.shape[-2]
        if spelling == "tril":
            hidden = torch.ones(size, size).tril() == 0
        elif spelling == "triu":
            hidden = torch.ones(size, size, dtype=torch.bool).triu(1)
        else:
            hidden = torch.arange(size) > torch.arange(size)[:, None]
        return (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v

    bounds, visible = [], KeyBounds.visible
    monkeypatch.setattr(KeyBounds, "visible", lambda own, *rest: bounds.append(own) or visible(own, *rest))
    inputs = [torch.randn(2, 3, 40, 8) for _ in range(3)]
    torch.testing.assert_close(compiled(model, db=db)(*inputs), model(*inputs))
    assert any(each.stops for each in bounds)


@pytest.mark.parametrize("holder", ["nothing", "view", "storage", "numpy", "lazy clone"])
def test_an_outputs_memory_is_taken_again_only_if_nothing_holds_it(torch, holder):
    from cinn_ray.torch_compile.outputs import OutputStorages

    pool, types = OutputStorages(), [((200, 100), (1, 200), torch.float32)]
    (first,) = pool.empty(types)
    storage = weakref.ref(first.fill_(1).untyped_storage())
    read = {
        "nothing": lambda x: lambda: 1,
        "view": lambda x: x[1:, 0].mean,
        "storage": lambda x: partial(lambda held: torch.empty(0).set_(held).mean(), x.untyped_storage()),
        "numpy": lambda x: np.from_dlpack(x).mean,
        "lazy clone": lambda x: torch._lazy_clone(x).mean,
    }[holder](first)
    del first
    (second,) = pool.empty(types)
    assert second.fill_(2).stride() == (1, 200) and read() == 1
    assert (second.untyped_storage() is storage()) == (holder in ("nothing", "lazy clone"))
    storage = weakref.ref(second.untyped_storage())
    del second
    for _ in range(2):
        assert storage() is not None
        pool.trim()
    assert storage() is None


@exhaustive
def test_kernels_run_on_pytorchs_threads_and_on_their_own_after_a_fork(torch, shared_db):
    python(
        "import os, sys, torch\n"
        "def threads_started_by_a_call():\n"
        "    before = set(os.listdir('/proc/self/task'))\n"
        "    assert (ours(x).numpy() == 2).all()\n"
        "    return len(set(os.listdir('/proc/self/task')) - before)\n"
        "torch.set_num_threads(2)\n"
        "ours = torch.compile(lambda x: x + 1, backend='cinn_ray', dynamic=True, options={'db': sys.argv[1]})\n"
        "ours(torch.ones(2))\n"
        "x = torch.ones(1 << 22)\n"
        "assert threads_started_by_a_call() == 0\n"
        "if not (child := os.fork()): os._exit(threads_started_by_a_call() != 1)\n"
        "assert os.waitpid(child, 0)[1] == 0\n",
        shared_db,
    )


@exhaustive
@pytest.mark.parametrize("cache", ["dynamic", "static", "pipeline"])
def test_generation_gives_eager_modes_tokens(torch, stats, shared_db, cache):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    config = transformers.GPT2Config(vocab_size=99, n_embd=96, n_layer=1, n_head=2, initializer_range=0.5)
    config.bos_token_id = config.eos_token_id = None
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(1, 99, (1, 5))

    def generate():
        options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
        if cache != "pipeline":
            return model.generate(ids, attention_mask=ids > 0, cache_implementation=cache, **options)[0].tolist()
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(it): it for it in range(99)}, "0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
        return pipeline("3 14 15 92 65", **options)[0]["generated_text"].split()

    expected = generate()
    model.compile(backend="cinn_ray", dynamic=True, options={"db": shared_db})
    assert generate() == expected
    assert len(set(expected[5:])) > 3
    assert stats.packs and not (stats.eager_calls or stats.unpacked)
    assert not any("mm" in op or "attention" in op for op in stats.left)
