"""PyTorch's convolutions, against eager mode, and their keys against those of the other front ends."""

import pytest

from cinn_ray.frontends.opening import open_model
from cinn_ray.planning.planner import plan_model
from tests.frontends.conftest import by_reference
from tests.helpers import parse, random


def test_each_form_of_an_export_means_what_it_does_in_eager_mode(torch, export):
    functional = torch.nn.functional

    def model(x, w, bias):
        return (
            functional.conv2d(x, w, bias, (2, 1), (1, 2), (1, 2)),
            functional.conv2d(functional.conv2d(x, w, None, 2, 2), w[:, :2], None, 3, 1, groups=2).flatten(1),
            functional.conv2d(x, w, padding="same", dilation=(1, 2)),
            functional.conv1d(x[:, :, 0], w[:, :1, 0], bias, 2, groups=4),
            functional.conv3d(x[:, :, None], w[..., None], padding=1),
            functional.conv_transpose2d(x, w, bias, 2, 1, (1, 0)),
            functional.conv_transpose2d(x, w[:, :2], bias, (3, 2), groups=2),
            functional.conv_transpose1d(x[0, :, 0], w[:, :1, 0], None, 1, 0, 1, 4, 2),
        )

    def inputs(*shape):
        return [torch.randn(each, dtype=torch.float64) for each in (shape, (4, 4, 3, 2), [4])]

    shapes = [dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC), None, None]
    source = open_model(export(model, *inputs(2, 4, 19, 18), shapes=shapes), fallback=False)
    given = inputs(3, 4, 14, 17)
    outputs = by_reference(source, dict(zip(("x", "w", "bias"), (each.numpy() for each in given), strict=True)))
    torch.testing.assert_close(tuple(map(torch.from_numpy, outputs.values())), model(*given))


def test_all_front_ends_reach_the_same_kernels(torch, export, saved):
    def keys(model):
        return [group.unsplit.info for group in plan_model(open_model(model, fallback=False)).groups]

    text = "(float[n, 4, h, w] x) => (y) { c = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, k, b)  y = Relu(c) }"
    module = torch.nn.Sequential(torch.nn.Conv2d(4, 6, 3, 2, 1), torch.nn.ReLU())
    file = export(module, torch.ones(2, 4, 9, 8), shapes=[dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)])
    assert keys(parse(text, k=random(6, 4, 3, 3), b=random(6))) == keys(file) == keys(saved / "convolution")


@pytest.mark.parametrize("has_gradients", [False, True])
def test_compile_takes_convolutions_in_inference(torch, compiled, stats, without_kernels, has_gradients):
    layers = torch.nn.Conv2d(2, 4, 3), torch.nn.ReLU(), torch.nn.Conv2d(4, 4, 3, groups=4)
    model = torch.nn.Sequential(*layers, torch.nn.ConvTranspose2d(4, 2, 2)).requires_grad_(has_gradients)
    x = torch.randn(2, 2, 6, 7).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(compiled(model)(x), model(x), check_stride=True)
    assert stats.left["aten.convolution"] == (3 if has_gradients else 0)
    assert not stats.eager_calls
