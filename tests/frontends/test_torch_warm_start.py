"""Stored traces: what a later process takes from the database, and above all what it must not take."""

import json
import sqlite3
from contextlib import ExitStack, closing, nullcontext

import pytest

import cinn_ray
from cinn_ray.serving.shape_recorder import flush_all
from cinn_ray.storage.raw_sql import digest
from tests.frontends.test_torch import exhaustive, python, with_gradients
from tests.storage.released import unpack


@pytest.fixture
def start(torch, stats, db):
    """Compiles as a new process would. The stats then count from there."""

    def compile_afresh(function, dynamic=None, fullgraph=False, **options):
        torch.compiler.reset()
        stats.reset()
        options = {"db": db} | options
        return torch.compile(function, backend="cinn_ray", dynamic=dynamic, fullgraph=fullgraph, options=options)

    return compile_afresh


def block(torch):
    class Block(torch.nn.Module):
        def __init__(self, eps=1e-5):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(4, 4), torch.nn.LayerNorm(4, eps)

        def forward(self, tokens):
            return self.norm(self.linear(tokens))

    return Block


def test_a_warm_start_neither_traces_nor_splits_nor_plans(torch, start, stats, monkeypatch):
    model = block(torch)().requires_grad_(False)
    start(model, dynamic=True)(torch.randn(3, 4))
    cold = stats.compiled, stats.left, stats.parts
    assert (stats.traced, stats.restored) == (1, 0)  # Its epsilon became a constant without a second graph.
    for name in ("torch_compile.graph_compiler.aot_autograd", "torch_compile.graph_compiler.Splitter"):
        monkeypatch.setattr(f"cinn_ray.{name}", None)
    monkeypatch.setattr("cinn_ray.planning.planner.plan_model", None)
    other = type(model)().requires_grad_(False)
    warm = start(other, dynamic=True, on_miss="error")
    for x in (torch.randn(7, 4), torch.randn(2, 4)):
        torch.testing.assert_close(warm(x), other(x))
    assert (stats.traced, stats.restored, stats.eager_calls) == (0, 1, 0)
    assert (stats.compiled, stats.left, stats.parts) == cold


def test_a_float_that_became_a_constant_is_guarded(torch, start, stats, without_kernels):
    model, x = block(torch)().requires_grad_(False), torch.randn(3, 4)
    for eps, traced in [(1e-5, 1), (0.5, 1), (1e-5, 0)]:
        model.norm.eps = eps
        compiled = start(model, dynamic=True)
        torch.testing.assert_close(compiled(x), model(x))
        assert stats.traced == traced
    model.norm.eps = 0.5
    torch.testing.assert_close(compiled(x), model(x))
    assert (stats.traced, stats.restored) == (0, 2)


def test_a_float_that_stays_an_input_shares_its_trace(torch, start, stats, without_kernels):
    x = torch.randn(3)
    for scale in (0.25, 3.5):
        torch.testing.assert_close(start(lambda x, scale: x * scale, dynamic=True)(x, scale), x * scale)
    assert stats.restored == 1


def test_guards_that_only_tracing_adds_are_checked_and_installed(torch, start, stats, without_kernels, monkeypatch):
    from cinn_ray.frontends.torch.decompositions import compile_decompositions

    def by_size(x):
        return x + 1 if x.shape[0] % 3 else x + 2

    monkeypatch.setitem(compile_decompositions(True, False), torch.ops.aten.sign.default, by_size)
    for sizes, counts in [([4], (1, 0)), ([5, 6, 7, 9], (1, 1)), ([12, 8], (0, 2))]:
        compiled = start(lambda x: x.sign(), dynamic=True)
        for x in map(torch.zeros, sizes):
            assert torch.equal(compiled(x), by_size(x))
        assert (stats.traced, stats.restored) == counts


def test_whatever_changes_a_trace_changes_its_key(torch, monkeypatch):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from cinn_ray.torch_compile.graph_compiler import GraphCompiler

    keys = []
    monkeypatch.setattr(GraphCompiler, "_restore", lambda self, _: keys.append(self._key) or self._module.forward)
    x, y = torch.ones(4, 4), torch.ones(4, 4)

    def key(function=lambda x, y: x + y * 2, inputs=(x, y), mode=None, dynamic=False, **options):
        torch.compiler.reset()
        with mode or nullcontext():
            torch.compile(function, backend="cinn_ray", dynamic=dynamic, options={"name": "f"} | options)(*inputs)
        return keys.pop()

    def setting(change, value, usual):
        stack = ExitStack()
        change(value)
        stack.callback(change, usual)
        return stack

    def ranged(most):
        marked = torch.ones(4, 4)
        torch._dynamo.mark_dynamic(marked, 0, min=2, max=most)
        return key(lambda x: x * 2, [marked])

    halves = torch.ones(8, 4)
    found = [
        key(),
        *(key(lambda x, y, factor=factor: x + y * factor) for factor in (3, 2.0, 2.0000000000000004, True, 0.0, -0.0)),
        key(lambda x, y: x - y * 2),
        key(lambda x, y: x + x * y),
        key(lambda x, y: y + x * y),
        key(lambda x, y: torch.add(x, y, alpha=2)),
        key(lambda x, y: torch.add(x, y, alpha=3)),
        key(lambda x, y: x + torch.tensor([1.0])),
        key(lambda x, y: x + torch.tensor([2.0])),
        *(key(inputs=(x, it)) for it in (y.t(), y.double(), y[0], y[:1].expand(4, 4), halves[4:], x.detach())),
        *(key(inputs=(x, it)) for it in (y.clone().requires_grad_(), torch.nn.Parameter(y, requires_grad=False))),
        key(dynamic=True),
        key(dynamic=True, inputs=(torch.ones(4, 5), torch.ones(4, 5))),
        ranged(8),
        ranged(9),
        key(mode=torch.no_grad()),
        key(mode=torch.autocast("cpu", torch.bfloat16)),
        key(mode=torch.autocast("cpu", torch.float16)),
        key(mode=sdpa_kernel(SDPBackend.MATH)),
        key(mode=torch._functorch.config.patch(cse=False)),
        key(mode=setting(torch.set_default_dtype, torch.float64, torch.float32)),
        key(mode=setting(torch.use_deterministic_algorithms, True, False)),
        key(precision="bfloat16"),
        key(name="g"),
    ]
    assert [at for at, each in enumerate(found) if found.count(each) > 1] == []
    assert key(inputs=(torch.randn(4, 4), torch.randn(4, 4))) == found[0]
    monkeypatch.setattr(torch.version, "git_version", "another")
    assert key() not in found


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=exhaustive)])
def test_mutations_aliases_and_gradients_survive(torch, start, stats, without_kernels, dynamic):
    def function(x, state, w):
        state.add_(x)
        hidden = (x * w + torch.tensor([1.0, -2.0, 3.0])).tanh()
        return hidden, hidden[1:], hidden.t(), state[0], w.view(1, 3), x

    def step(run, backward):
        torch.manual_seed(0)
        x, state, w = torch.randn(4, 3), torch.randn(4, 3), torch.randn(3, requires_grad=True)
        outputs = run(x, state, w)
        assert outputs[5] is x and outputs[3]._base is state and outputs[4]._base is w
        assert outputs[1]._base is outputs[0] and outputs[2]._base is outputs[0]
        loss = sum((each * torch.randn(each.shape)).sum() for each in outputs)
        for _ in range(backward):
            loss.backward(retain_graph=True)
        return outputs, [each.stride() for each in outputs], state, w.grad

    # The first start never needs its backward graph, so the second splits that, and the third finds it split.
    for backward, counts in [(0, (1, 0)), (2, (0, 1)), (2, (0, 1))]:
        torch.testing.assert_close(step(start(function, dynamic), backward), step(function, backward))
        assert (stats.traced, stats.restored, stats.eager_calls) == (*counts, 0)
    assert stats.compiled["aten.sum"]


def test_what_cannot_be_stored_is_traced_each_time_and_counted(torch, start, stats, without_kernels):
    @torch.library.custom_op("warm_start::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    base = torch.ones(4)
    cases = [
        ("the custom op warm_start.twice.default", lambda x: twice(x) + 1, lambda: [torch.ones(3)]),
        (
            "an input whose shape or strides change",
            lambda x: torch.ops.aten.squeeze_(x) + 1,
            lambda: [torch.ones(1, 3)],
        ),
        ("a change to one of several inputs that share memory", lambda x, y: x.mul_(1) + y, lambda: base.chunk(2)),
    ]
    for reason, function, inputs in cases:
        for _ in range(2):
            torch.testing.assert_close(start(function)(*inputs()), function(*inputs()))
            assert (stats.traced, stats.unstored) == (1, {reason: 1})


def test_a_trace_needs_a_known_pytorch_and_upgrades_no_schema(torch, start, stats, db, without_kernels, monkeypatch):
    released = unpack(db).read_bytes()
    assert start(torch.exp)(torch.zeros(1)) == 1
    assert stats.unstored == {"an old schema": 1} and db.read_bytes() == released
    monkeypatch.setattr("cinn_ray.torch_compile.trace_keys.TORCH_RELEASES", ())
    assert start(torch.exp)(torch.zeros(1)) == 1
    assert stats.unstored == {"this release of PyTorch": 1}


def test_a_restored_graph_plans_and_falls_back_without_tracing(torch, start, stats, db):
    def function(x):
        return (x.t() * 2).exp()

    x = torch.randn(3, 5, requires_grad=True)
    start(function, dynamic=True)(x).sum().backward()
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("DELETE FROM plans WHERE plan NOT LIKE '%\"trace\"%'")
    compiled, seeds = start(function, dynamic=True), torch.randn(2, 5, 3)
    got, expected = (torch.autograd.grad(each(x), x, seeds, is_grads_batched=True) for each in (compiled, function))
    torch.testing.assert_close(got, expected)
    assert (stats.traced, stats.restored, stats.eager_calls) == (0, 1, 1) and stats.hits


def test_no_stored_text_becomes_python_source(torch, start, db, without_kernels):
    def function(x):
        return x.sum(0, keepdim=True, dtype=torch.float64).sort(stable=True).values, x[1:]

    start(function)(torch.ones(3))
    with closing(sqlite3.connect(db)) as connection:
        ((text,),) = connection.execute("SELECT plan FROM plans")
        for old, new in [('"stable":', '"stable=print(1),dim":'), ('"base_idx":0', '"base_idx":"print(1)"')]:
            with connection:
                altered = json.dumps(json.loads(text.replace(old, new)))
                connection.execute("UPDATE plans SET plan = ?, checksum = ?", (altered, digest(altered)))
            assert old in text
            with pytest.warns(UserWarning, match="stored trace of function cannot be read"):
                assert start(function)(torch.ones(3))[0] == 3


def test_a_module_is_one_model_with_the_users_dims(torch, start, stats, db, tmp_path, program, without_ray):
    class Broken(torch.nn.Module):
        def forward(self, tokens):
            hidden = tokens.exp()
            torch._dynamo.graph_break()
            return hidden.neg()

    x, database = torch.randn(3, 5), cinn_ray.KernelDatabase(db)
    start(Broken(), dynamic=True, on_miss="record")(x)
    start(Broken(), dynamic=True, name="team/copy")(x)
    flush_all()
    shapes = [row["dims"] for row in database.misses() if row["model"] == "Broken"]
    assert {"tokens.0": 3, "tokens.1": 5} in shapes
    with closing(sqlite3.connect(db)) as connection, connection:  # Another module may call a shared part's dims so.
        connection.execute("UPDATE misses SET dims = replace(dims, 'tokens', 'words')")
    program("warm", "--misses", "--db", db, "--trials", 0)
    listed = database.models()
    assert [row["names"] for row in listed] == [["Broken"], ["team/copy"]] and all(row["targets"] for row in listed)
    assert database.stats()["models"] == 2 and database.verify() == []
    program("report", "--db", db, "--model", "Broken", "--output", "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count('<span class="name">') == 1 and "tokens.1" in page

    assert database.export(tmp_path / "bundle.db", model=listed[1]["id"])["models"] == 1
    assert [row["names"] for row in cinn_ray.KernelDatabase(tmp_path / "bundle.db").models()] == [["team/copy"]]
    torch.testing.assert_close(
        start(Broken(), True, name="team/copy", db=tmp_path / "bundle.db", on_miss="error")(x), -x.exp()
    )
    assert (stats.traced, stats.restored) == (0, 2)

    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("UPDATE plans SET created_at = '2020-01-01 00:00:00' WHERE plan LIKE '%\"trace\"%'")
    assert database.gc(older_than="30d")["models"] == []  # A trace stays for as long as its parts do.
    assert sorted(database.gc(max_size=0)["models"]) == ["Broken", "team/copy"] and not database.models()


@pytest.mark.parametrize("is_shared", [False, True])
def test_gc_keeps_the_traces_of_a_model_that_is_served(torch, start, stats, db, is_shared):
    layer, x, database = torch.nn.Linear(72, 72), torch.randn(3, 72), cinn_ray.KernelDatabase(db)
    if is_shared:  # Its matrix is then read in place, by another plan than the trace first named.
        layer.share_memory()
    with torch.no_grad():
        start(layer, on_miss="record")(x)
        flush_all()
        assert database.gc(max_size="1KB")["models"] == []
        torch.testing.assert_close(start(layer, on_miss="error")(x), layer(x))
    assert (stats.traced, stats.restored) == (0, 1)


def test_dims_and_modules_are_named_through_decorators(torch, monkeypatch):
    from functools import wraps

    from cinn_ray.torch_compile.naming import compiled_name, dim_names

    def decorated(forward):
        return wraps(forward)(lambda self, *args, **kwargs: forward(self, *args, **kwargs))

    class Encoder(torch.nn.Module):
        @decorated
        def forward(self, ids, extras, shift):
            return ids.sum() + extras["mask"].sum() + shift

    def backend(module, _):
        seen.append((compiled_name(), *dim_names(torch._guards.TracingContext.get().fake_mode.shape_env).values()))
        return module.forward

    seen, model = [], Encoder()
    for target in (model, model.forward):
        torch.compiler.reset()
        torch.compile(target, backend=backend, dynamic=True)(torch.ones(2), extras={"mask": torch.ones(2, 3)}, shift=5)
    torch.compile(torch.nn.Tanh(), backend=backend, dynamic=True)(torch.ones(2))
    assert seen == [("Encoder", "ids.0", "extras_mask.1", "shift")] * 2 + [("Tanh", "input.0")]


@exhaustive
@pytest.mark.parametrize("dynamic", [False, True])
def test_every_case_is_the_same_when_restored(torch, start, stats, without_kernels, dynamic):
    """The reference needs each part's nodes, so this also splits each stored graph again."""
    from tests.frontends import torch_cases
    from tests.frontends.test_torch import CASES

    for case in (getattr(torch_cases, name) for name in CASES):
        results = []
        for _ in range(2):
            torch.manual_seed(0)  # AOTAutograd marks the axes of the tensors that it saves, so each start has its own.
            inputs = torch.randn(5, 6), torch.randn(5, 6), torch.randint(-4, 5, (5, 6))
            leaves = [each.requires_grad_() for each in inputs[:2] if case in torch_cases.DIFFERENTIABLE]
            compiled = start(case, dynamic, fullgraph=True)
            results.append(with_gradients(torch, compiled, inputs, leaves) if leaves else compiled(*inputs))
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
        assert (stats.restored, stats.unstored) == (1, {}), case


@exhaustive
def test_another_process_finds_the_trace(db):
    code = """if True:
        import sys, torch
        from cinn_ray.torch_backend import stats
        model = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
        compiled = torch.compile(model, backend="cinn_ray", dynamic=True, options={"db": sys.argv[1]})
        x = torch.randn(int(sys.argv[2]), 3, 8)
        torch.testing.assert_close(compiled(x), model(x))
        print(stats.traced, stats.restored, sorted({"ray", "pycuda", "sqlalchemy"} & sys.modules.keys()))
    """
    assert [python(code, db, size) for size in (5, 7)] == ["1 0 ['sqlalchemy']\n", "0 1 []\n"]
