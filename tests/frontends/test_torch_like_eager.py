"""Where a compiler is tempted to differ from eager mode: errors, strides, tangents, and the edges of each type."""

import math

import numpy as np
import pytest

import cinn_ray
from cinn_ray.errors import BuildError, CheckError, InputError, OutOfBoundsError
from cinn_ray.frontends.opening import open_model
from cinn_ray.planning.planner import plan_model
from tests.helpers import GPU_FAMILY


@pytest.fixture
def like_eager(torch, compiled):
    def check(function, *inputs, dynamic=False, **tolerance):
        torch.compiler.reset()
        got = compiled(function, dynamic)(*inputs)
        torch.testing.assert_close(got, function(*inputs), equal_nan=True, check_stride=True, **tolerance)

    return check


def test_an_assertion_stops_bad_data_in_training_and_inference(torch, compiled, without_kernels):
    def model(x):
        torch._assert_async((x > 0).all())
        torch._assert_async((x < 9).all(), "too large")
        return x.log()

    for requires_grad in (False, True):
        ours = compiled(model)
        assert ours(torch.ones(2, requires_grad=requires_grad)).tolist() == [0, 0]
        for value, message in [(-1.0, "got zero"), (10.0, "too large")]:
            with pytest.raises(RuntimeError, match=message):
                ours(torch.full([2], value, requires_grad=requires_grad))


@pytest.mark.parametrize("target", ["cpu", pytest.param(GPU_FAMILY, marks=pytest.mark.gpu)])
def test_an_exports_checks_run_in_our_kernels(torch, export, shared_db, request, target):
    def model(x, divisor):
        torch._assert_async((x > 0).all())
        torch._assert_async((x < 9).all(), "too large")
        return x // divisor

    file = export(model, torch.ones(2).long(), torch.tensor(1))
    if target != "cpu":
        request.getfixturevalue("gpu")
    loaded = cinn_ray.load(file, shared_db, target, fallback=False)
    for x, divisor, message in [([1, 0], 2, "got zero"), ([9, 1], 2, "too large"), ([1, 1], 0, "ZeroDivisionError")]:
        with pytest.raises(CheckError, match=message):
            loaded.run({"x": x, "divisor": divisor})
        assert loaded.run({"x": [7, 1], "divisor": -2})["output_0"].tolist() == [-4, -1]


def test_an_exports_checks_outlast_the_ops_that_pytorch_runs(torch, export, shared_db):
    def model(x, divisor):
        torch._check(x.sum().item() < 100)
        return (x % divisor).cummin(0).values

    loaded = cinn_ray.load(export(model, torch.ones(2).long(), torch.ones(2).long()), shared_db)
    assert loaded.run({"x": [7, 4], "divisor": [5, 3]})["output_0"].tolist() == [2, 1]
    with pytest.raises(CheckError, match=r"aten\.remainder divides an integer by 0"):
        loaded.run({"x": [7, 4], "divisor": [5, 0]})
    with pytest.raises(InputError, match="Runtime assertion failed"):
        loaded.run({"x": [70, 40], "divisor": [5, 3]})


def test_integers_are_not_divided_by_zero(torch, compiled):
    x, zero = torch.tensor([7, -7]), torch.tensor([1, 0])
    for divide in (torch.fmod, lambda a, b: a.div(b, rounding_mode="trunc"), lambda a, _: a // 0):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            compiled(divide)(x, zero)
    assert compiled(lambda a, b: a % b)(x[:0, None], zero).shape == (0, 2)


def test_an_index_is_checked_even_if_its_element_is_not_used(torch, compiled):
    x, ours = torch.arange(6.0).view(2, 3), compiled(lambda x, rows, columns: x[rows, columns][:1] + 1)
    assert ours(x, torch.tensor([1, -2]), torch.tensor([0, 2])).tolist() == [4]
    for rows, columns in [([1, 2], [0, 2]), ([1, 1], [0, -4])]:
        with pytest.raises(OutOfBoundsError, match=r"aten\.index"):
            ours(x, torch.tensor(rows), torch.tensor(columns))
    with pytest.raises(IndexError):
        compiled(lambda x: x[torch.full([1], 5)])(x)


def test_ops_that_compile_only_one_by_one_are_left_with_a_warning(torch, compiled, stats):
    with pytest.warns(UserWarning, match="leaves a part of the graph to PyTorch"), pytest.raises(IndexError):
        compiled(lambda x: x.sin().index_select(0, torch.full([], 5).reshape(1)))(torch.ones(3))
    assert stats.left["aten.sin"] == 1


def test_what_eager_mode_refuses_is_refused(torch, compiled):
    x = torch.ones(2, 3, dtype=torch.int8)
    for function, message in [
        (lambda x, _: x**-1, "negative integer powers"),
        (lambda x, n: x.masked_fill(x > 0, n), "without overflow"),
        (lambda x, _: x.half().masked_fill(x > 0, -1e9), "without overflow"),
        (lambda x, n: x[:0].index_select(1, torch.arange(n)), "out of bounds"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            compiled(function, dynamic=True)(x, 300)


def test_an_export_keeps_the_checks_of_linear_algebra(torch, export, shared_db):
    loaded = cinn_ray.load(export(lambda x: torch.linalg.cholesky(x), torch.eye(2)), shared_db)
    assert loaded.run({"x": [[4, 0], [0, 9]]})["output_0"].tolist() == [[2, 0], [0, 3]]
    with pytest.raises(InputError, match="not positive-definite"):
        loaded.run({"x": [[4, 0], [0, -9]]})


def test_no_check_is_added_where_none_can_fail_unseen(torch, export):
    file = export(lambda table, ids: table[ids // 2] * 2, torch.ones(4, 3), torch.ones(2).long())
    assert len(plan_model(open_model(file)).plan["steps"]) == 1


def test_tangents_and_batched_gradients_pass_through(torch, compiled, stats, without_kernels):
    forward_ad = torch.autograd.forward_ad

    def model(x):
        return torch.nn.functional.elu(x.T.half()).float().roll(1, 0) * x.T

    def tangent(function, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent

    def gradients(function, x):
        y = function(x)
        batched = torch.autograd.grad(y, x, torch.ones(4, 3, 2).cumsum(0), retain_graph=True, is_grads_batched=True)
        return batched, tangent(lambda seed: torch.autograd.grad(y, x, seed)[0], torch.ones(3, 2))

    x, ours = torch.randn(2, 3), compiled(model)
    ours(x)  # Dynamo will reuse this graph, which it traced without tangents.
    assert stats.eager_calls == 0
    torch.testing.assert_close(tangent(ours, x), tangent(model, x))
    x.requires_grad_()
    torch.testing.assert_close(tangent(ours, x), tangent(model, x))
    torch.testing.assert_close(gradients(ours, x), gradients(model, x), rtol=2e-3, atol=2e-3)
    assert stats.eager_calls == 4


def test_a_jagged_tensor_is_compiled(torch, compiled, stats, without_kernels):
    values = torch.randn(7, 4)
    x = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 7]))
    torch.testing.assert_close(compiled(lambda x: x + 1, dynamic=True)(x).values(), values + 1)
    assert stats.compiled["aten.add"] == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_eager_modes_strides(torch, like_eager, stats, without_kernels, dynamic):
    functional = torch.nn.functional

    def model(x, one_channel):
        rolled, last = x.roll(1, 0), one_channel.to(memory_format=torch.channels_last)
        return (
            rolled, rolled.as_strided((3, 4), (5, 1)) * 2, functional.logsigmoid(x), last,
            torch.logical_and(x[0], x[1, :, :1].mT.contiguous().mT), functional.group_norm(x, 1),
            functional.batch_norm(x.mT, None, None, training=True), torch.view_as_complex(x[:0, 0, 0, :2] * 2),
        )  # fmt: skip

    x = torch.randn(2, 3, 5, 4, dtype=torch.float64).to(memory_format=torch.channels_last)
    like_eager(model, x, torch.randn(2, 1, 6, 7), dynamic=dynamic)
    assert not stats.left and not stats.eager_calls


def test_inputs_and_outputs_can_be_resized(torch, compiled):
    x = torch.ones(2, 3, requires_grad=True)
    y = compiled(lambda x: x.T * 2)(x).detach()
    y.untyped_storage().resize_(400)
    assert y.tolist() == [[2, 2]] * 3
    x.untyped_storage().resize_(0)
    assert compiled(lambda x: x.T * 2)(torch.ones(2, 3)).resize_(100)[:6].tolist() == [2] * 6


def test_a_product_of_products_has_a_key(torch, like_eager, without_kernels):
    like_eager(lambda x: x @ x @ x, torch.randn(3, 3, dtype=torch.float64))


def test_integers_beyond_64_bits_are_pytorchs(torch, like_eager, stats, without_kernels):
    like_eager(lambda x, n: x + n, torch.ones(2), 2**63 + 5, dynamic=True)
    like_eager(lambda x, n: x + n * n if n > 5 else x, torch.ones(2), 2**32 - 1, dynamic=True)
    like_eager(lambda x, n: (x * n + n * n % 7) % n if n > 5 else x, torch.arange(8), 2**40 + 1, dynamic=True)
    assert stats.eager_calls == 3


def test_a_part_that_fails_to_compile_is_pytorchs_but_a_compiler_is_needed(torch, compiled, stats, db, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(BuildError, match="needs a compiler"):
        compiled(lambda x: x + 1, db=db)(torch.ones(2))
    monkeypatch.setenv("CC", "false")
    with pytest.warns(UserWarning, match="leaves a part of the graph to PyTorch"):
        assert compiled(lambda x: x + 2, db=db)(torch.ones(2)).tolist() == [3, 3]
    assert stats.eager_calls == 1


def test_corners_of_arithmetic_have_eager_modes_bits(torch, like_eager):
    def model(x, half, flags):
        scalar = x[2] / 3
        return (
            1 / (x % 1.5), 1 / (x % -1.5), half + 1.1, 1.1 - half, half - scalar, scalar * half, half * scalar,
            half.add(half.flip(0), alpha=-1.01), flags**True, flags**False,
        )  # fmt: skip

    half = torch.tensor([-1.1015625, -1.125, 1.1015625, 7.5], dtype=torch.bfloat16)
    like_eager(model, torch.tensor([-3.0, 3.0, 3.3, -0.25]), half, half > 0, rtol=0, atol=0)


def test_a_beta_that_is_zero_at_run_time_hides_the_bias(torch, like_eager):
    bias, x = torch.full((4, 4), math.nan), torch.randn(4, 4)
    like_eager(lambda bias, x: torch.addmm(bias, x, x, beta=x.shape[0] % 2), bias, x, dynamic=True)


def test_losses_and_gradients_in_half_types_are_eager_modes(torch, compiled, without_kernels):
    functional = torch.nn.functional

    def results(wrap, x, weight, odds):
        def model(x, weight, odds):
            loss = functional.nll_loss(x, torch.arange(len(x)) % 4, reduction="sum")
            return loss, functional.layer_norm(x, [4], weight), odds.logit(0.1)

        loss, *outputs = wrap(model)(x, weight, odds)
        return loss, *torch.autograd.grad(outputs, [weight, odds], list(map(torch.ones_like, outputs)))

    x, odds = torch.randn(600, 4, dtype=torch.bfloat16), torch.tensor([math.nan, 0.5], requires_grad=True)
    inputs = x, torch.ones(4, dtype=x.dtype, requires_grad=True), odds
    torch.testing.assert_close(results(compiled, *inputs), results(lambda model: model, *inputs), equal_nan=True)


def test_a_norm_of_half_inputs_with_float32_weights_saves_an_exact_mean(torch, compiled):
    def model(x, weight):
        return torch.nn.functional.layer_norm(x, [4], weight)

    x, weight = torch.randn(600, 4, dtype=torch.bfloat16) + 9, torch.ones(4, requires_grad=True)
    got, exact = compiled(model)(x, weight), model(x.double(), weight.double())
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), weight) for each in (got, exact)), rtol=0, atol=1e-3)


def test_a_masked_key_that_is_not_finite_shows_as_in_eager(torch, like_eager):
    attend = torch.nn.functional.scaled_dot_product_attention

    def model(q, k, v, seen):
        spelled_out = (q @ k.mT + torch.where(seen, 0, -math.inf)).softmax(-1) @ v
        return attend(q, k, v, seen), attend(q, k, v, is_causal=True), spelled_out

    q, k, v = torch.randn(3, 3, 4, 2).unbind()
    k[0, 3, 0], k[1, 3, 1] = math.nan, math.inf
    seen = torch.tensor([True, True, True, False])
    for result in model(q, k, v, seen):
        assert result[0].isnan().all() and result[1].isnan().any() and result[1:].isfinite().any()
    like_eager(model, q, k, v, seen)


NORMS = {
    "std": lambda f, x: x.std(1),
    "l2": lambda f, x: x.norm(dim=1),
    "layer": lambda f, x: f.layer_norm(x, [77]),
    "rms": lambda f, x: f.rms_norm(x, [77], eps=0.0),
    "group": lambda f, x: f.group_norm(x.view(-1, 7, 11), 1, x.new_full([7], 1.3), x.new_full([7], 0.5)),
    "batch": lambda f, x: f.batch_norm(x.T, x.new_zeros(5), x.new_ones(5), training=True).T,
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_and_their_gradients_are_right_on_flat_huge_and_tiny_rows(torch, compiled, stats, name):
    def results(function, x):
        y = function(x.requires_grad_())
        (gradient,) = torch.autograd.grad(y, x, torch.arange(y.numel()).view(y.shape).cos().to(y.dtype))
        return y.detach().double().reshape(5, -1), gradient.double()

    def model(x):
        return NORMS[name](torch.nn.functional, x)

    x = torch.randn(5, 77) * torch.tensor([[1], [3e19], [1e30], [1e-25], [0]])
    x[4] = 730.1
    for got, exact in zip(results(compiled(model), x), results(model, x.double()), strict=True):
        assert ((got - exact).abs() <= 1e-5 * exact.abs().amax(1, keepdim=True).clamp(min=1e-30)).all()
    assert not stats.left


def test_an_exports_norms_are_right_on_huge_rows(torch, export, shared_db):
    def model(x):
        return torch.nn.functional.rms_norm(x, [9]), torch.nn.functional.normalize(x)

    x = torch.randn(2, 9) * 1e25
    outputs = cinn_ray.load(export(model, x), shared_db, fallback=False).run({"x": x.numpy()})
    np.testing.assert_allclose(list(outputs.values()), torch.stack(model(x.double())), rtol=1e-5)


def test_an_export_names_just_the_ops_that_release_0_1_got_wrong(torch, export):
    functional = torch.nn.functional

    def right(x, i, half):
        frozen = functional.batch_norm(x, x[0], x[1])
        return frozen, x.norm(p=1), x / x, x + 1.1, i // 2, i / i, half + 0.5, half * 1.1, half + half, x.addmm(x, x)

    def wrong(x, i, half):
        torch._assert_async(x.all())
        norms = functional.layer_norm(x, [2]), functional.batch_norm(x, None, None, training=True), x.norm(), x.std()
        return *norms, i // i, x % 2, half + 1.1, x[0, 0] * half

    inputs = torch.ones(2, 2), torch.ones(2).long(), torch.ones(2).half()
    assert open_model(export(right, *inputs)).corrected_ops() == []
    names = "_assert_async layer_norm batch_norm linalg_vector_norm std floor_divide remainder add mul"
    assert open_model(export(wrong, *inputs)).corrected_ops() == [f"aten.{name}" for name in names.split()]
