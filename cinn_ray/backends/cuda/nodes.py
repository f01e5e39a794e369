"""Changing the kernel nodes of a graph that is already instantiated."""

from collections.abc import Sequence

import numpy as np

from cinn_ray.backends.cuda.driver import Graph, as_extra, bindings, fail
from cinn_ray.backends.gpu.launches import Launch

_DEPENDENCIES = 3  # The bindings for CUDA 12 and 13 differ only in the results behind this one.


def last_captured_node(stream: int) -> object:
    """Return the node of the kernel that was just launched on a capturing stream."""
    status, *results = bindings().cuStreamGetCaptureInfo(stream)
    if status:
        fail("cuStreamGetCaptureInfo", status)
    if results[0] != bindings().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        fail("cuStreamGetCaptureInfo", bindings().CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
    (node,) = results[_DEPENDENCIES]
    return bindings().CUgraphNode(int(node))  # The driver's list lasts only until the stream's next call.


class NodeArguments:
    """What the driver takes to make several nodes run one function, each on buffers of its own."""

    def __init__(self, function: object, launches: Sequence[Launch]) -> None:
        """Each node's words will keep the distance to the first node's that they have in these launches."""
        first = launches[0]
        self._words = np.array([np.frombuffer(each.parameters, np.int64) for each in launches])
        self._distances = self._words - self._words[0]
        self._size = np.array([len(first.parameters)], np.int64)
        self._extras = [as_extra(words.ctypes.data, self._size.ctypes.data) for words in self._words]
        self._structs = [bindings().CUDA_KERNEL_NODE_PARAMS() for _ in launches]
        self._grid = 0, 0
        for struct, extra in zip(self._structs, self._extras, strict=True):
            struct.func, struct.extra, struct.sharedMemBytes = function, extra.buffer_info()[0], first.shared_bytes
            struct.blockDimX, struct.blockDimY, struct.blockDimZ, struct.gridDimZ = first.threads, 1, 1, 1

    def update(self, graph: Graph, nodes: Sequence[object], first: Launch) -> None:
        """Give the first node this launch and the others theirs. Launches of the graph that are queued keep the old."""
        np.add(self._distances, np.frombuffer(first.parameters, np.int64), out=self._words)
        if first.grid != self._grid:
            self._grid = 0, 0  # An interrupt may leave the structs with different grids.
            for struct in self._structs:
                struct.gridDimX, struct.gridDimY = first.grid
            self._grid = first.grid
        set_parameters, handle = bindings().cuGraphExecKernelNodeSetParams, graph.handle
        for node, struct in zip(nodes, self._structs, strict=True):
            if status := set_parameters(handle, node, struct)[0]:
                fail("cuGraphExecKernelNodeSetParams", status)
