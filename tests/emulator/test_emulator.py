"""The emulator is the only check of the CUDA back end on most machines, so it must catch what a GPU would."""

import ctypes
import struct
import subprocess
import sys
from contextlib import ExitStack

import ml_dtypes
import numpy as np
import pytest
from cuda import pathfinder
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

SOURCE = r"""
#define WARP 32
#define KERNEL(name, threads, ...) extern "C" __global__ void __launch_bounds__(threads) name(__VA_ARGS__)
struct alignas(16) Four { float lane[4]; };

template <bool with_barrier> __device__ __forceinline__ void sum(const float* x, float* y, float* partial) {
    float total = x[blockIdx.x * 128 + threadIdx.x];
    for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(0xffffffffu, total, distance);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = total;
    if (with_barrier) __syncthreads();
    if (threadIdx.x == 0) y[blockIdx.x] = partial[0] + partial[1] + partial[2] + partial[3];
}
__device__ void meet() { __syncthreads(); }

KERNEL(sum_rows, 128, const float* __restrict__ x, float* y) {
    __shared__ float partial[4];
    sum<true>(x, y, partial);
}
KERNEL(racy_sum_rows, 128, const float* x, float* y) {
    __shared__ float partial[4];
    sum<false>(x, y, partial);
}
KERNEL(increment, 128, float* x, long at) { x[at] += 1e37f; }
KERNEL(load_vector, 128, float* x, long at) {
    Four four = *(const Four*)(x + at);
    x[0] = four.lane[1];
}
KERNEL(store_vector, 128, float* x, long at) { *(Four*)(x + at) = Four{}; }
KERNEL(read_shared, 128, float* x, long at) {
    __shared__ float staged[4];
    x[0] = staged[at];
}
KERNEL(diverge, 128, float* x, long at) {
    if (threadIdx.x < at) meet(); else meet();
}
KERNEL(narrow, 128, float* values, unsigned short* brains) {
    float x = values[threadIdx.x];
    unsigned short y;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x));
    brains[threadIdx.x] = y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(y));
    values[threadIdx.x] = x;
}
KERNEL(idle, 128) {}
"""
ROWS = np.arange(16 * 128, dtype=np.float32).reshape(16, 128)
STEP = np.float32(1e37)
Result = cu.CUresult


def ok(returned):
    status, *values = returned
    assert status == 0, status
    return values[0] if values else None


@pytest.fixture(scope="module")
def compiled():
    program = ok(nvrtc.nvrtcCreateProgram(SOURCE.encode(), b"kernels.cu", 0, [], []))
    ok(nvrtc.nvrtcCompileProgram(program, 2, [b"--no-cache", b"--gpu-architecture=sm_90"]))
    cubin = bytes(ok(nvrtc.nvrtcGetCUBINSize(program)))
    ok(nvrtc.nvrtcGetCUBIN(program, cubin))
    return cubin


@pytest.fixture
def cubin(emulator, compiled):
    emulator.register(SOURCE, compiled)
    return compiled


class Gpu:
    def __init__(self, cubin):
        self.module = ok(cu.cuModuleLoadData(cubin))
        self.stream = ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def upload(self, array):
        address = int(ok(cu.cuMemAlloc(array.nbytes)))
        ok(cu.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self.stream))
        return address

    def download(self, address, count, dtype=np.float32):
        array = np.empty(count, dtype)
        ok(cu.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self.stream))
        return array

    def launch(self, name, *arguments, blocks=1, threads=1):
        function = ok(cu.cuModuleGetFunction(self.module, name.encode()))
        words = np.array(arguments, np.int64)
        pointers = words.ctypes.data + 8 * np.arange(len(words))
        return cu.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, self.stream, pointers.ctypes.data, 0)


@pytest.fixture
def gpu(cubin):
    ok(cu.cuInit(0))
    with ExitStack() as cleanup:
        ok(cu.cuCtxPushCurrent(ok(cu.cuDevicePrimaryCtxRetain(0))))
        cleanup.callback(cu.cuDevicePrimaryCtxRelease, 0)
        cleanup.callback(cu.cuCtxPopCurrent)
        yield Gpu(cubin)


@pytest.mark.parametrize(("kernel", "right"), [("sum_rows", True), ("racy_sum_rows", False)])
def test_a_block_reduction_is_right_only_with_its_barrier(emulator, gpu, kernel, right):
    sums = gpu.upload(np.zeros(16, np.float32))
    ok(gpu.launch(kernel, gpu.upload(ROWS), sums, blocks=16, threads=128))
    assert np.array_equal(gpu.download(sums, 16), ROWS.sum(axis=1)) == right
    assert emulator.launches() == [(kernel, (16, 1, 1), (128, 1, 1), int(gpu.stream))]


def test_narrowing_rounds_to_even_and_keeps_nan(gpu):
    values = np.array([1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 1e-7, -np.inf, np.nan], np.float32)
    halves, brains = gpu.upload(values), gpu.upload(np.zeros(7, np.uint16))
    ok(gpu.launch("narrow", halves, brains, threads=7))
    np.testing.assert_array_equal(gpu.download(halves, 7), values.astype(np.float16))
    brains = gpu.download(brains, 7, ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(brains, values.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.parametrize(
    ("kernel", "harmless", "harmful", "error"),
    [
        ("increment", 0, -1, Result.CUDA_ERROR_ILLEGAL_ADDRESS),
        ("increment", 8, 9, Result.CUDA_ERROR_ILLEGAL_ADDRESS),
        ("increment", 8, 12, Result.CUDA_ERROR_ILLEGAL_ADDRESS),
        ("load_vector", 4, 1, Result.CUDA_ERROR_ILLEGAL_INSTRUCTION),
        ("store_vector", 4, 2, Result.CUDA_ERROR_ILLEGAL_INSTRUCTION),
        ("read_shared", 3, 4, Result.CUDA_ERROR_ILLEGAL_INSTRUCTION),
        ("diverge", 64, 32, Result.CUDA_ERROR_LAUNCH_FAILED),
    ],
)
def test_a_fault_is_late_and_sticky(gpu, kernel, harmless, harmful, error):
    address = gpu.upload(np.zeros(9, np.float32))
    ok(gpu.launch(kernel, address, harmless, threads=64))
    ok(cu.cuCtxSynchronize())
    ok(gpu.launch(kernel, address, harmful, threads=64))
    assert cu.cuStreamSynchronize(gpu.stream) == (error,)
    assert cu.cuMemAlloc(4)[0] == error


def test_a_kernel_cannot_reach_pageable_memory(gpu):
    pageable = np.zeros(1, np.float32)
    ok(gpu.launch("increment", pageable.ctypes.data, 0))
    assert cu.cuCtxSynchronize() == (Result.CUDA_ERROR_ILLEGAL_ADDRESS,)


def test_bad_requests_are_refused_at_once(gpu, cubin, monkeypatch):
    assert gpu.launch("idle", threads=129) == gpu.launch("idle", blocks=0) == (Result.CUDA_ERROR_INVALID_VALUE,)
    assert cu.cuMemsetD8(gpu.upload(ROWS), 0, ROWS.nbytes + 1) == (Result.CUDA_ERROR_INVALID_VALUE,)
    monkeypatch.setenv("EMULATED_GPUS", "Older GPU:8.0")
    assert cu.cuModuleLoadData(cubin)[0] == Result.CUDA_ERROR_NO_BINARY_FOR_GPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cu.cuInit(0) == (Result.CUDA_ERROR_NO_DEVICE,)


def test_work_is_deferred_until_something_waits_for_it(gpu):
    host = ok(cu.cuMemHostAlloc(4, cu.CU_MEMHOSTALLOC_DEVICEMAP))
    value = ctypes.c_float.from_address(host)
    value.value = 0
    ok(gpu.launch("increment", int(ok(cu.cuMemHostGetDevicePointer(host, 0))), 0))
    ok(cu.cuStreamSynchronize(0))
    assert value.value == 0

    event = ok(cu.cuEventCreate(0))
    ok(cu.cuEventRecord(event, gpu.stream))
    ok(cu.cuStreamWaitEvent(0, event, 0))
    assert value.value == 0
    ok(cu.cuStreamSynchronize(0))
    assert value.value == STEP


def test_a_graph_replays(emulator, gpu):
    address = gpu.upload(np.zeros(1, np.float32))
    ok(cu.cuStreamBeginCapture(gpu.stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    ok(gpu.launch("increment", address, 0))
    executable = ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(gpu.stream)), 0))
    before = emulator.calls("cuGraphLaunch")
    for _ in range(2):
        ok(cu.cuGraphLaunch(executable, gpu.stream))
    assert gpu.download(address, 1) == 2 * STEP
    assert emulator.calls("cuGraphLaunch") == before + 2


def test_an_allocation_spoils_a_capture(gpu):
    ok(cu.cuStreamBeginCapture(gpu.stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    assert cu.cuMemAlloc(4)[0] == Result.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    assert cu.cuStreamEndCapture(gpu.stream)[0] == Result.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED


def test_cublas_multiplies_column_major_batches(gpu):
    cublas = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    long, handle = ctypes.c_int64, ctypes.c_void_p()
    assert cublas.cublasCreate_v2(ctypes.byref(handle)) == 0
    assert cublas.cublasSetStream_v2(handle, long(int(gpu.stream))) == 0
    left, right = ROWS[0, :24].reshape(2, 3, 4), ROWS[1, :20].reshape(5, 4)
    product = int(ok(cu.cuMemAlloc(30 * 4)))
    one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))

    def multiply(leading):
        inputs = map(long, (gpu.upload(right), leading, 0, gpu.upload(left), 4, 12))
        sizes, output = map(long, (5, 3, 4)), map(long, (product, 5, 15, 2))
        return cublas.cublasSgemmStridedBatched_64(handle, 1, 0, *sizes, one, *inputs, zero, *output)

    assert multiply(leading=3) != 0
    assert multiply(leading=4) == 0
    np.testing.assert_array_equal(gpu.download(product, 30), (left @ right.T).ravel())


def test_pycuda_runs_and_times_a_kernel(cubin):
    pycuda = pytest.importorskip("pycuda.driver")
    pycuda.init()
    device = pycuda.Device(0)
    assert (device.name(), device.compute_capability()) == ("Emulated GPU", (9, 0))
    context = device.retain_primary_context()
    context.push()
    try:
        function = pycuda.module_from_buffer(cubin).get_function("sum_rows")
        rows, sums = pycuda.to_device(ROWS), pycuda.mem_alloc(16 * 4)
        start = pycuda.Event().record()
        function(rows, sums, block=(128, 1, 1), grid=(16, 1))
        assert pycuda.Event().record().synchronize().time_since(start) > 0
        np.testing.assert_array_equal(pycuda.from_device(sums, 16, np.float32), ROWS.sum(axis=1))
        with pytest.raises(pycuda.LogicError):
            function._launch_kernel((1, 1, 1), (128, 1, 1), struct.pack("q", int(rows)), 0, None)
        del function, rows, sums, start
    finally:
        context.pop()
        context.detach()


def test_a_child_process_registers_what_it_compiles(emulator, tmp_path):
    package = tmp_path / "cinn_ray/backends/cuda"
    package.mkdir(parents=True)
    (tmp_path / "cinn_ray/__init__.py").touch()
    (package / "compiler.py").write_text("def compile_kernel(source): return source.encode()")
    script = """if True:
        import os, pathlib, sys
        assert not {"ctypes", "emulator_registry"} & set(sys.modules)
        from cinn_ray.backends.cuda import compiler
        from cuda.bindings import driver
        compiler.compile_kernel("// child")
        assert any(pathlib.Path(os.environ["EMULATOR_FOLDER"]).glob("kernels/8-*.cpp"))
        assert driver.cuInit(0) == (0,)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
