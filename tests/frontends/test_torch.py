"""Both ways in from PyTorch."""

import subprocess
import sys

import numpy as np
import pytest

import cinn_ray
from cinn_ray.errors import InputError, MissError, ModelError
from cinn_ray.frontends.opening import open_model
from cinn_ray.graph import reference
from cinn_ray.planning.planner import plan_model
from cinn_ray.runtime.feeds import compute_sizes
from cinn_ray.serving.shape_recorder import flush_all
from tests.frontends.conftest import by_reference
from tests.helpers import EXHAUSTIVE, LAYER_NORM, only_info

exhaustive = pytest.mark.skipif(not EXHAUSTIVE, reason="Slow. Set CINN_RAY_TEST_ALL_CASES.")
CASES = [
    "promotion",
    "arithmetic",
    "special_values",
    "reductions",
    "movement",
    "activations",
    "norms_and_losses",
    "half_types",
    "safe_softmax",
]


def with_gradients(torch, function, inputs, leaves):
    torch.manual_seed(1)
    outputs = function(*inputs)
    total = sum((each * torch.randn(each.shape)).sum() for each in outputs)
    return [*outputs, *torch.autograd.grad(total, leaves, allow_unused=True)]


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "mode", ["static", pytest.param("dynamic", marks=exhaustive), pytest.param("kernels", marks=exhaustive)]
)
@pytest.mark.parametrize("name", CASES)
def test_ops_mean_what_they_do_in_pytorch(torch, compiled, stats, request, name, mode):
    from tests.frontends import torch_cases

    if mode != "kernels":
        request.getfixturevalue("without_kernels")
    case = getattr(torch_cases, name)
    ours = compiled(case, dynamic=mode != "static")
    for shape in [(5, 6)] + [(7, 4)] * (mode != "static"):
        inputs = torch.randn(shape), torch.randn(shape), torch.randint(-4, 5, shape)
        if case in torch_cases.DIFFERENTIABLE and EXHAUSTIVE:
            leaves = [each.requires_grad_() for each in inputs[:2]]
            got, expected = (with_gradients(torch, each, inputs, leaves) for each in (ours, case))
        else:
            got, expected = ours(*inputs), case(*inputs)
        torch.testing.assert_close(list(got), list(expected), equal_nan=True)
    assert stats.compiled and not stats.left


@pytest.fixture
def attended(monkeypatch):
    """The types of the queries that reach our attention."""
    from cinn_ray.frontends.torch import attention

    types, honest = set(), attention.attention
    monkeypatch.setattr(
        attention, "attention", lambda g, q, *rest, **named: types.add(q.dtype) or honest(g, q, *rest, **named)
    )
    return types


def attention_inputs(torch, queries=5, keys=6):
    """In float64, since the middle of the reference's interval is too rough in float32."""
    x, y = (torch.randn(queries, keys, dtype=torch.float64) for _ in range(2))
    return x, y, torch.randint(-4, 5, (queries, keys))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=exhaustive)])
def test_attention_stays_whole_under_compile(torch, compiled, stats, without_kernels, dynamic):
    from tests.frontends.torch_cases import attention

    inputs = attention_inputs(torch)
    expected = attention(*inputs)
    torch.testing.assert_close(compiled(attention, dynamic)(*inputs), expected)
    assert not stats.left
    assert sum(count for op, count in stats.compiled.items() if "attention" in op) == len(expected)


def test_pytorchs_fused_attention_is_ours_for_inference(torch, compiled, stats, without_kernels):
    attend, kernel = (
        torch.nn.functional.scaled_dot_product_attention,
        "aten._scaled_dot_product_flash_attention_for_cpu",
    )

    def model(x):
        return [attend(x, x, x), attend(x[0], x[0], x[0])]

    x = torch.randn(2, 3, 5, 4, dtype=torch.float64)
    torch.testing.assert_close(compiled(model)(x), model(x))
    assert (stats.left, stats.compiled) == ({}, {kernel: 1, "cinn_ray.scaled_dot_product_attention": 1})
    stats.reset()
    x.requires_grad_()
    ours = compiled(model)
    torch.testing.assert_close(*(with_gradients(torch, each, [x], [x]) for each in (ours, model)))
    assert (stats.left[kernel], stats.compiled["aten._safe_softmax"]) == (1, 1)


def test_attention_under_dropout_autocast_and_transforms_is_as_in_eager(torch, compiled, without_kernels):
    attend, forward_ad = torch.nn.functional.scaled_dot_product_attention, torch.autograd.forward_ad

    def model(x):
        with torch.autocast("cpu"):
            narrow = attend(*[x.float()] * 3)
        return attend(x, x, x, dropout_p=0.5), narrow, torch.vmap(lambda it: attend(it, it, it))(x)

    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(attend(forward_ad.make_dual(x, x.cos()), x, x)).tangent

    x, results = torch.randn(3, 5, 4, dtype=torch.float64), []
    for each in (compiled(model), model):
        torch.manual_seed(1)
        results.append(each(x))
    torch.testing.assert_close(*results)
    torch.testing.assert_close(compiled(tangent)(x), tangent(x))


def test_exported_attention_stays_whole(torch, export):
    from tests.frontends.torch_cases import attention

    sizes = torch.export.Dim("queries", min=5), torch.export.Dim("keys", min=5)
    file = export(attention, *attention_inputs(torch), shapes=[sizes] * 3)
    source = open_model(file, fallback=False)
    inputs = attention_inputs(torch, 9, 7)
    expected, graph = attention(*inputs), source.graph(source.read)
    assert {node.name for node in reference.topological(graph.outputs.values()) if node.op == "exp"} == {
        "aten.scaled_dot_product_attention"
    }
    outputs = by_reference(source, dict(zip("xyi", (each.numpy() for each in inputs), strict=True)))
    torch.testing.assert_close(tuple(map(torch.from_numpy, outputs.values())), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_an_exported_block_runs_in_our_kernels_alone(torch, export, shared_db, attended, dtype):
    from cinn_ray.frontends.torch.tensors import to_array, to_tensor

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.output = torch.nn.Linear(16, 64), torch.nn.Linear(32, 16, bias=False)

        def forward(self, x):
            q, k, v = self.project(x).unflatten(-1, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
            y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return self.output(y.transpose(1, 2).flatten(2))

    block, x = Block().to(dtype := getattr(torch, dtype)), torch.randn(2, 37, 16, dtype=dtype)
    file = export(block, x[:, :5].clone(), shapes=[{1: torch.export.Dim("length")}])
    stages = [node for group in plan_model(open_model(file)).groups for node in group.unsplit.info.body.contractions]
    assert sorted((node.op, node.inputs[1].dtype) for node in stages) == [
        (op, str(dtype).removeprefix("torch.")) for op in ("dot", "dot", "scores", "softmax_dot")
    ]
    got = to_tensor(cinn_ray.load(file, shared_db, fallback=False).run({"x": to_array(x)})["output_0"])
    assert (got.dtype, attended) == (dtype, {str(dtype).removeprefix("torch.")})
    torch.testing.assert_close(got.double(), block.double()(x.double()), rtol=0, atol=4 * torch.finfo(dtype).eps)


def test_a_precision_rounds_the_operands_from_both_ways_in(torch, compiled, export, shared_db):
    layer, x = torch.nn.Linear(40, 24).requires_grad_(False), torch.randn(5, 40)
    expected = x.bfloat16().float() @ layer.weight.bfloat16().float().T + layer.bias
    assert (expected - layer(x)).abs().max() > 1e-3
    torch.testing.assert_close(compiled(layer, precision=torch.bfloat16)(x), expected)
    loaded = cinn_ray.load(export(layer, x), shared_db, precision=torch.bfloat16)
    torch.testing.assert_close(torch.from_numpy(loaded.run({"input": x.numpy()})["output_0"]), expected)


def test_exported_fused_kernels_are_ours_where_only_their_output_is_used(torch, export):
    aten, attend = torch.ops.aten, torch.nn.functional.scaled_dot_product_attention

    def model(q, k, bias):
        return (
            aten._scaled_dot_product_flash_attention_for_cpu(q, k, k, 0.0, True, attn_mask=bias, scale=0.3)[0],
            aten._scaled_dot_product_efficient_attention(q, k, k, bias, False, 0.0, True, scale=0.3)[0],
            aten._scaled_dot_product_cudnn_attention(q, k, k, bias, False, 0.0, True, False, scale=0.3)[0],
            aten._scaled_dot_product_flash_attention(q, k, k, 0.0, True, scale=0.3)[0],
        )

    q, k, bias = (torch.randn(2, 3, *shape, dtype=torch.float64) for shape in [(4, 8), (6, 8), (4, 6)])
    source, seen = open_model(export(model, q, k, bias), fallback=False), torch.ones(4, 6, dtype=torch.bool)
    outputs = by_reference(source, {"q": q.numpy(), "k": k.numpy(), "bias": bias.numpy()})
    expected = [attend(q, k, k, bias.masked_fill(~seen.tril(), -torch.inf), scale=0.3)] * 3
    expected.append(attend(q, k, k, seen.tril(2), scale=0.3))
    torch.testing.assert_close(list(map(torch.from_numpy, outputs.values())), expected)


def test_exported_attention_with_dropout_or_a_logsumexp_is_pytorchs(torch, export, shared_db):
    def model(q):
        _, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, q, q)
        return logsumexp, torch.nn.functional.scaled_dot_product_attention(q, q, q, dropout_p=0.5)

    file = export(model, q := torch.randn(2, 3, 4, 8))
    with pytest.raises(ModelError, match=r"only the output is compiled.*draws random numbers"):
        cinn_ray.load(file, shared_db, fallback=False)
    loaded = cinn_ray.load(file, shared_db)
    torch.manual_seed(1)
    outputs = tuple(map(torch.from_numpy, loaded.run({"q": q.numpy()}).values()))
    torch.manual_seed(1)
    torch.testing.assert_close(outputs, model(q))


def test_training_takes_turns_with_pytorch_at_any_size(torch, compiled, stats):
    weight, direction = torch.randn(6, 6, requires_grad=True), torch.randn(1, 2, 3)

    def model(x):
        crossed = torch.linalg.cross((x @ weight).tanh().view(-1, 2, 3), direction).flatten(1)
        return [torch.nn.functional.dropout(crossed) * torch.rand_like(x)]

    ours = compiled(model, dynamic=True)
    for rows in (5, 17):
        x = torch.randn(rows, 6, requires_grad=True)
        torch.testing.assert_close(*(with_gradients(torch, each, [x], [x, weight]) for each in (ours, model)))
    assert set(stats.left) == {"aten.linalg_cross", "aten.empty", "aten.bernoulli", "aten.rand_like"}
    assert stats.compiled["aten.mm"] == 3
    assert stats.parts == 4


def test_dropout_splits_no_part_and_draws_eager_modes_numbers(torch, compiled, stats, without_kernels):
    dropout, x = torch.nn.functional.dropout, torch.randn(5, 6, requires_grad=True)

    def model(x):
        return [dropout(dropout(x.sin(), 0.3).cos(), 0.3).exp()]

    torch.testing.assert_close(*(with_gradients(torch, each, [x], [x]) for each in (compiled(model), model)))
    assert (stats.parts, stats.left["aten.bernoulli"]) == (2, 2)


def test_a_large_embedding_has_eager_modes_gradient(torch, compiled, without_kernels):
    table, ids = torch.nn.Embedding(1 << 16, 16, padding_idx=2), torch.tensor([[1, 2, 1], [65535, 0, 1]])

    def model(ids):
        return [table(ids)]

    got, expected = (with_gradients(torch, each, [ids], [table.weight]) for each in (compiled(model), model))
    torch.testing.assert_close(got, expected)


def test_strided_inputs_are_read_where_they_lie(torch, compiled, request):
    base = torch.randn(4, 6, 8)
    views = [base.permute(2, 0, 1), base[:, 1:4, 2:], base[..., 1::2], base[1, :, :1].expand(3, 6, 5), base[2, 3, 4]]

    def model(views):
        return [each * 2 for each in views]

    torch.testing.assert_close(compiled(model)(views), model(views), check_stride=True)
    fed = request.getfixturevalue("without_kernels")
    torch.compiler.reset()
    compiled(model)(views)
    assert all(array.flags.c_contiguous for array in fed)
    assert sorted(array.ctypes.data for array in fed) == sorted(view.data_ptr() for view in views)


def test_a_tensor_is_read_whatever_its_flags_and_can_still_grow(torch):
    from cinn_ray.frontends.torch.tensors import to_array

    for dtype in (torch.float32, torch.bfloat16):
        x = torch.ones(2, dtype=dtype)
        assert to_array(x).ctypes.data == x.data_ptr()
        assert to_array(torch._neg_view(x)).tolist() == [-1, -1]
        assert to_array(torch._efficientzerotensor(2, dtype=dtype)).tolist() == [0, 0]
        assert to_array(x[:0]).shape == (0,)
        x.resize_(100)


def test_aliases_and_mutations_are_as_in_eager(torch, compiled, without_kernels):
    def model(x, half):
        x[0].add_(1)
        doubled = x.T * 2
        return x[1:], doubled, doubled[0], x.clone(), x.clone(), half.T * 2

    def use(function):
        x = torch.arange(6.0).reshape(2, 3).clone()
        outputs = function(x, torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True))
        for amount, each in enumerate(outputs, 1):
            each.add_(amount)
        return x, *outputs

    torch.testing.assert_close(use(compiled(model)), use(model), check_stride=True)


def test_what_we_cannot_match_is_left_to_pytorch(torch, compiled, stats, without_kernels):
    def model(x, small, offset):
        return x // 0.1, x[x > 0].exp(), (x * 1j).abs(), small < 300, small + offset, x.addmv(x.diag() / 0, x, alpha=0)

    ours, inputs = compiled(model, dynamic=True), (torch.randn(5), torch.arange(5, dtype=torch.uint8))
    for offset in (3, -3):
        torch.testing.assert_close(ours(*inputs, offset), model(*inputs, offset))
    assert {"aten.index", "aten.exp", "aten.abs", "aten.lt", "aten.addmv"} < set(stats.left)
    assert "aten.add" in stats.compiled


def test_another_device_is_left_to_pytorch_with_a_warning(torch, compiled, stats):
    with pytest.warns(UserWarning, match="leaves those on meta to PyTorch"):
        assert compiled(lambda x: x + 1)(torch.ones(2, device="meta")).is_meta
    assert stats.left == {"aten.add": 1}


def test_a_negative_embedding_index_is_an_error(torch, compiled):
    with pytest.raises(InputError, match=r"out of bounds in aten\.embedding"):
        compiled(torch.nn.Embedding(4, 2).requires_grad_(False))(torch.tensor([0, -1]))


def test_an_unknown_option_is_named(torch, compiled):
    with pytest.raises(Exception, match=r"no option 'on_mis'\. Did you mean 'on_miss'"):
        compiled(lambda x: x + 1, on_mis="error")(torch.ones(2))


def test_a_recorded_layer_norm_is_tuned_and_shared_by_all_front_ends(
    torch, compiled, stats, export, db, without_ray, saved
):
    norm, x = torch.nn.LayerNorm(24, bias=False).requires_grad_(False), torch.randn(5, 24)
    with pytest.raises(MissError, match="Run the model once with on_miss='compile'"):
        compiled(norm, dynamic=True, db=db, on_miss="error")(x)
    compiled(norm, dynamic=True, db=db, on_miss="record")(x)
    assert cinn_ray.warm(db=db, misses=True, trials=1).failed == 0
    rows = cinn_ray.KernelDatabase(db).ls()
    assert (
        {row["fusion_hash"] for row in rows} == {only_info(LAYER_NORM).hash} == {only_info(saved / "layer_norm").hash}
    )
    assert "tuned" in {row["status"] for row in rows}
    exported = cinn_ray.load(export(norm, x, shapes=[{0: torch.export.Dim("n")}]), db, on_miss="error")
    exported.run({"input": x.numpy()})
    assert exported.stats.untuned_calls == 0


def test_compiled_graphs_take_new_kernels_and_each_layer_keeps_its_weights(torch, compiled, db, without_ray):
    layers = [torch.nn.Linear(4, 8, bias=False).requires_grad_(False) for _ in range(2)]
    run, x = compiled(lambda layer, x: layer(x), db=db, on_miss="record"), torch.randn(3, 4)

    def recorded_calls():
        for layer in layers:
            torch.testing.assert_close(run(layer, x), layer(x))
        flush_all()
        return sum(row["calls"] for row in cinn_ray.KernelDatabase(db).misses())

    assert recorded_calls() == 2
    cinn_ray.warm(db=db, misses=True, trials=1)
    assert cinn_ray.torch_backend.refresh() > 0  # The graphs of earlier tests may add to it.
    assert recorded_calls() == 0


def test_a_parts_key_ignores_names_and_example_sizes(torch, compiled, monkeypatch, without_kernels):
    keys, load = [], cinn_ray.torch_compile.running.load
    monkeypatch.setattr("cinn_ray.torch_compile.running.load", lambda part, **_: keys.append(part.key) or load(part))
    compiled(lambda a, b: (a - b).flatten() * 2, dynamic=True)(torch.ones(3, 4), torch.ones(3, 4))
    compiled(lambda z, other: (z - other).flatten() * 2, dynamic=True)(torch.ones(9, 5), torch.ones(9, 5))
    compiled(lambda a, b: (a - b).flatten() * 3, dynamic=True)(torch.ones(3, 4), torch.ones(3, 4))
    assert keys[0] == keys[1] != keys[2]


def test_a_part_with_a_product_keeps_the_key_that_it_had_in_release_0_1(torch, compiled, monkeypatch, without_kernels):
    keys, load = [], cinn_ray.torch_compile.running.load
    monkeypatch.setattr(
        "cinn_ray.torch_compile.running.load", lambda part, **_: keys.append(part.key[:16]) or load(part)
    )
    compiled(lambda a, b: torch.addmm(a, a, b).relu(), dynamic=True)(torch.ones(3, 4), torch.ones(4, 4))
    assert keys == ["2948e8174b66dfaf"]


def test_a_warmed_export_serves_other_weights_without_pytorch(torch, export, db, tmp_path, without_ray):
    first, second = (torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU()) for _ in range(2))
    second[0].bias.data = torch.randn(7)[1::2]
    first[0].bias.data = torch.randn(7)[1::2]
    shapes = [{0: torch.export.Dim("batch", min=3, max=9)}]
    summary = cinn_ray.warm(export(first, torch.ones(4, 4), shapes=shapes), db=db, trials=0)
    assert summary.failed == 0
    assert summary.dims == {"input.0": (3, 9)}
    file = export(second, torch.ones(6, 4), shapes=shapes, name="second.pt2")
    printed = python(
        "import sys, cinn_ray\n"
        "model = cinn_ray.load(*sys.argv[1:], on_miss='error')\n"
        "print(*model.run({'input': [[1, -2, 3, 4]] * 5})['output_0'].flat)\n"
        "assert not {'torch', 'sympy'} & set(sys.modules) and not model.stats.generic_calls",
        file,
        db,
    )
    expected = second(torch.tensor([[1.0, -2, 3, 4]] * 5)).flatten()
    torch.testing.assert_close(torch.tensor(list(map(float, printed.split()))), expected)
    with pytest.raises(InputError, match=r"input\.0 to be at most 9"):
        cinn_ray.load(file, db).run({"input": np.ones((10, 4), np.float32)})


def test_an_export_takes_turns_with_pytorch(torch, export, shared_db):
    def model(x):
        ordered = (x * 2).T.cummax(-1).values
        return {"scaled": ordered * x.shape[0] ** -0.5, "found": x[x > 0] + 1, "sorted": ordered, "again": ordered}

    file = export(model, torch.randn(5, 3), shapes=[{0: torch.export.Dim("n")}])
    with pytest.raises(ModelError, match=r"aten\.cummax \(1 node\), aten\.index \(1 node: "):
        cinn_ray.load(file, shared_db, fallback=False)
    x, loaded = torch.randn(9, 3), cinn_ray.load(file, shared_db)
    outputs = loaded.run({"x": x.numpy()})
    torch.testing.assert_close({name: torch.from_numpy(each) for name, each in outputs.items()}, model(x))
    assert not np.shares_memory(outputs["sorted"], outputs["again"])


def test_a_derived_dim_is_solved_and_checked(torch, export, shared_db):
    shapes = [{0: 2 * torch.export.Dim("half", max=10) + 1}]
    loaded = cinn_ray.load(export(lambda x: x[1:].view(-1, 2).sum(1), torch.ones(7), shapes=shapes), shared_db)
    assert loaded.run({"x": [9, 1, 2, 3, 4]})["output_0"].tolist() == [3, 7]
    for size in (6, 23):
        with pytest.raises(InputError, match=rf"x\.0={size}"):
            loaded.run({"x": [1] * size})


def test_an_export_refuses_sizes_that_would_take_another_branch(torch, export):
    file = export(lambda x: x + 1 if x.shape[0] % 3 else x, torch.ones(4), shapes=[{0: torch.export.Dim.AUTO}])
    plan = plan_model(open_model(file)).plan
    compute_sizes(plan, [(5,)])
    with pytest.raises(InputError, match="it was exported for"):
        compute_sizes(plan, [(6,)])


def test_guards_on_starred_arguments_are_checked(torch, export):
    def model(x, *past):
        return x + 1 if past[1].shape[0] % 3 else x

    shapes = {"x": None, "past": (None, {0: torch.export.Dim.AUTO})}
    plan = plan_model(open_model(export(model, torch.ones(2), torch.ones(2), torch.ones(4), shapes=shapes))).plan
    compute_sizes(plan, [(2,), (2,), (5,)])
    with pytest.raises(InputError, match="it was exported for"):
        compute_sizes(plan, [(2,), (2,), (6,)])


def test_files_that_cannot_be_served_say_why(torch, export, tmp_path):
    with pytest.raises(ModelError, match=r"changes 'running_mean'.* eval\(\)"):
        cinn_ray.load(export(torch.nn.BatchNorm1d(3), torch.ones(2, 3)))
    (tmp_path / "text.pt2").write_text("no archive")
    with pytest.raises(ModelError, match=r"not a file from torch\.export\.save"):
        cinn_ray.load(tmp_path / "text.pt2")


def language_model(name):
    transformers = pytest.importorskip("transformers")
    if name == "bert":
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
        return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=99, **sizes))
    config = transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=4, use_cache=False)
    return transformers.GPT2LMHeadModel(config)


def tokens(torch, batch, length):
    ids = torch.randint(0, 99, (batch, length))
    return {"input_ids": ids, "attention_mask": (torch.arange(length) < length - torch.arange(batch)[:, None]).long()}


def train_like_eager(name, training, db, on_miss):
    import torch

    model = language_model(name).train(training)
    ours = torch.compile(model, backend="cinn_ray", dynamic=True, options={"db": db, "on_miss": on_miss})
    for shape in [(2, 7), (3, 11)]:
        inputs, results = tokens(torch, *shape), []
        for each in (ours, model):
            torch.manual_seed(1)
            output = each(**inputs, labels=inputs["input_ids"])
            results.append([output.logits, output.loss, *torch.autograd.grad(output.loss, list(model.parameters()))])
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("training", [False, pytest.param(True, marks=exhaustive)])
@pytest.mark.parametrize("name", ["bert", pytest.param("gpt2", marks=exhaustive)])
def test_language_models_match_eager_here_and_in_a_second_process(stats, shared_db, name, training):
    train_like_eager(name, training, shared_db, "compile")
    ours, theirs = (
        sum(count for op, count in ops.items() if not op.endswith("mm") and "attention" not in op)
        for ops in (stats.compiled, stats.left)
    )
    print(f"{name}, training={training}: {ours} of {ours + theirs} ops in {stats.parts} parts; left {stats.left}")
    assert ours >= 0.9 * (ours + theirs)
    python(f"from tests.frontends.test_torch import *; train_like_eager{name, training, str(shared_db), 'error'}")


@pytest.mark.parametrize("name", ["gpt2", pytest.param("bert", marks=exhaustive)])
def test_exported_language_models_need_no_fallback(torch, shared_db, tmp_path, name):
    model, inputs = language_model(name).eval(), tokens(torch, 2, 7)
    shapes = dict.fromkeys(inputs, (torch.export.Dim("batch", max=8), torch.export.Dim("length", max=64)))
    torch.export.save(torch.export.export(model, (), inputs, dynamic_shapes=shapes), tmp_path / "model.pt2")
    loaded = cinn_ray.load(tmp_path / "model.pt2", shared_db, fallback=False)
    for shape in [(3, 11), (1, 1), (1, 64)]:
        inputs = tokens(torch, *shape)
        logits = loaded.run({name: each.numpy() for name, each in inputs.items()})["logits"]
        torch.testing.assert_close(torch.from_numpy(logits), model(**inputs).logits)
