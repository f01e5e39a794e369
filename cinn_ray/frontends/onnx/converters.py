"""The ONNX ops that become our own kernels."""

from cinn_ray.frontends.onnx import elementwise, movement, reductions

CONVERTERS = {**elementwise.CONVERTERS, **movement.CONVERTERS, **reductions.CONVERTERS}
OLDEST_OPSET = 11  # An op of an older one is read too, if it has not changed since.
