PYTHON ?= python3
BIN := .venv/bin

.PHONY: run serving-wheel serving-check quick test floors floors-torch floors-cuda lint digests fuzz conformance opinfo bench closed-loop cluster-check autoscaler-check gpu-check gpu-rehearsal gpu-pack arm-check conda-check hip-check sycl-check paddle-check hub-check pycuda

# Warm a small transformer block, serve it, and print its time and error.
run: .venv/installed
	$(BIN)/python examples/transformer_block.py build/block.onnx
	$(BIN)/cinn-ray warm configs/block.toml
	$(BIN)/python examples/serve_block.py build/block.onnx build/kernels.db

# The same source with numpy and little else, for machines that only serve.
serving-wheel: .venv/installed
	$(BIN)/python -m tools.serving_wheel dist/serving

# Install that wheel in a bare environment, and serve a signed bundle there. The defaults are what `make run` leaves.
MODEL ?= build/block.onnx
DB ?= build/kernels.db
serving-check: serving-wheel
	$(BIN)/python .ci/serving-check.py dist/serving/*.whl $(MODEL) $(DB)

test: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal --durations=10

# The compiler, storage and serving on a CPU, without Ray, PostgreSQL, a GPU or a network. Takes under two minutes.
QUICK_TESTS := formats symbolic graph fusion ir passes planning runtime explain util warming/test_job.py \
	warming/test_reuse.py serving/test_loader.py storage/test_queries.py storage/test_tuning_results.py \
	lowering/test_nests.py lowering/test_choices.py lowering/test_softmax_page.py frontends/test_onnx.py \
	frontends/test_builder.py cli/test_bad_input.py test_docs.py test_generated_code.py
quick: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal -m 'not (gpu or postgres or slow)' \
		$(addprefix tests/,$(QUICK_TESTS))

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each dependency at the oldest version that pyproject.toml allows. $(call AT_FLOORS,NAME,EXTRAS,OPTIONS) makes such an
# environment and is its pytest.
UV := build/floors/uv/bin/uv
AT_FLOORS = $(UV) venv --quiet --clear --python $(PYTHON) build/floors/$(1) && \
	$(UV) pip install --quiet --python build/floors/$(1) --resolution lowest-direct $(3) --editable . \
		-r pyproject.toml $(addprefix --extra ,$(2)) && \
	$(UV) pip install --quiet --python build/floors/$(1) pytest hypothesis 'nvidia-cuda-runtime>=13,<14' && \
	build/floors/$(1)/bin/python -m pytest --quiet
CUBIN_TESTS := tests/backends/test_cuda.py::test_each_target_gets_a_cubin_for_its_architecture

# It has no PyCUDA, so the tests that need a GPU are left to floors-cuda.
floors: $(UV)
	$(call AT_FLOORS,base,cluster fallback nvrtc postgres) -m 'not gpu' $(CUBIN_TESTS) \
		tests/cli/test_db.py tests/symbolic tests/test_dtypes.py tests/serving/test_loader.py tests/storage/test_rights.py \
		tests/frontends/test_fallback.py tests/frontends/test_onnx.py tests/frontends/test_specializing.py \
		tests/reporting/test_report.py::test_a_released_database_is_read_and_left_as_it_is

# Downloads a CUDA build of PyTorch, about 3 GB. That release cannot save the files of the two tests that are left out.
floors-torch: $(UV)
	$(call AT_FLOORS,torch,torch triton) tests/frontends/test_pt2.py \
		tests/frontends/test_torch.py tests/frontends/test_torch_like_eager.py -k 'not exported_fused and not gpus_alone' \
		tests/backends/test_triton_binaries.py::test_a_product_reaches_the_matrix_units_and_says_what_it_needs

# For CUDA 13 and for CUDA 12, under the emulator. Building the oldest PyCUDA takes three minutes.
CUDA_TESTS := tests/backends/test_cublaslt_header.py tests/warming/test_gpus.py::test_a_miss_is_compiled_and_checked_on_the_gpu \
	tests/warming/test_gpus.py::test_a_gpu_upgrades_untuned_rows_and_a_new_process_serves_them
floors-cuda: $(UV) build/floors/pycuda/built
	$(call AT_FLOORS,cuda,cuda,--find-links build/floors/pycuda) $(CUDA_TESTS)
	$(call AT_FLOORS,cuda12,cuda12,--find-links build/floors/pycuda) $(CUDA_TESTS)

build/floors/pycuda/built: pyproject.toml
	.ci/build-pycuda $(PYTHON) $(@D) "$$(grep -om1 'pycuda>=[0-9.]*' pyproject.toml | tr '>' =)"
	touch $@

$(UV):
	$(PYTHON) -m venv build/floors/uv
	build/floors/uv/bin/pip install --quiet uv

# Record the generated code after a change to it. REVISION must be above that of the last release.
digests: .venv/installed-dev
	$(BIN)/python -m tests.generated_code

# Fresh random graphs, and then a tenth as many under AddressSanitizer. Each takes about a second of CPU.
GRAPHS ?= 2000
fuzz: .venv/installed-dev
	$(BIN)/python -m tests.fuzz --graphs $(GRAPHS)
	$(BIN)/python -m tests.fuzz --graphs $$(( ($(GRAPHS) + 9) / 10 )) --sanitize

# All of ONNX's node tests, whose results become the tables of docs/reference/onnx.md.
conformance: .venv/installed-dev
	$(BIN)/python -m tests.frontends.conformance

# PyTorch's OpInfo database under torch.compile. A run that was stopped resumes, and one that passed starts afresh.
opinfo: .venv/installed-dev
	$(BIN)/python -m tests.frontends.opinfo $(OPINFO)
	rm build/opinfo/log.jsonl

# The figures of docs/reference/performance.md. Takes over two hours, on an otherwise idle machine.
bench: .venv/installed-dev
	$(BIN)/pip install --quiet --editable '.[bench]'
	mkdir -p build/bench
	$(BIN)/python benchmarks/workloads/side_by_side.py --work build/bench --json build/bench/groups.json
	$(BIN)/python benchmarks/models.py --rounds 3 --json build/bench/models.json
	$(BIN)/python benchmarks/plot.py build/bench/groups.json build/bench/models.json build/bench/speed.png
	$(BIN)/pip install --quiet --no-deps openvino  # Its one other dependency sends statistics.
	$(BIN)/python benchmarks/workloads/whole_models.py --work build/bench/whole \
		--cases minilm:bf16,minilm:int8,bert:bf16,bert:int8,smollm2:bf16,smollm2:int4
	$(BIN)/python benchmarks/workloads/decoding.py --work build/bench/whole
	$(BIN)/python benchmarks/workloads/tuning_gains.py --work build/bench/whole
	$(BIN)/python benchmarks/workloads/fallback.py --work build/bench/whole
	-$(BIN)/python benchmarks/workloads/whole_models.py --trials 0 \
		--cases resnet50,resnet50:bf16,vit,vit:bf16,whisper,whisper:bf16,mobilenet  # It may reject rows, as the docs explain.
	$(BIN)/pip install --quiet --no-binary llama-cpp-python llama-cpp-python gguf
	$(BIN)/python benchmarks/workloads/generation.py --work build/bench/generation --trials 0
	$(BIN)/python benchmarks/workloads/first_token.py
	rm -rf build/bench/torch
	$(BIN)/python benchmarks/workloads/torch_start.py --work build/bench/torch
	$(BIN)/python benchmarks/workloads/torch_compile.py --work build/bench/torch
	$(BIN)/python benchmarks/minilm.py
	$(BIN)/python -m benchmarks.products
	$(BIN)/python -m benchmarks.search --work build/bench/search
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/limits.py
	$(BIN)/python -m benchmarks.scheduler builders --rounds 2
	$(BIN)/python -m benchmarks.scheduler calls
	$(BIN)/python -m benchmarks.scheduler processes --builders 16 --groups 40 --cores 0.15
	$(BIN)/python -m benchmarks.database

# Serve a small model beside a watcher, until it runs tuned. See docs/guide/service.md.
closed-loop: .venv/installed
	$(BIN)/python -m benchmarks.closed_loop

# This runs pytest with no way out of the machine, and ends every process that it leaves. It needs root. The shell
# stays, as the first process, to reap orphans.
SEALED_PYTEST := unshare --net --pid --fork --kill-child --mount-proc sh -c 'ip link set lo up && "$$@"; exit $$?' - \
	$(BIN)/python -m pytest --capture=no --tb=short

# A job on four hosts and a database on a fifth, with delay, a partition and a lost host. See docs/internals/testing.md.
cluster-check: .venv/installed-dev
	$(SEALED_PYTEST) tests/cluster/check_network.py

# Jobs that grow a cluster from no workers under Ray's autoscaler, with emulated GPUs, and let it shrink.
autoscaler-check: pycuda
	$(SEALED_PYTEST) tests/cluster/check_autoscaler.py

# The stages of docs/internals/gpu-pack.md: on this machine's GPU, on an emulated one, and packed for a host without a network.
GPU_STAGES := correctness models tuning groups decoding pytorch
EVERY_STAGE = status=0; for stage in $(GPU_STAGES); do $(BIN)/python -m benchmarks.gpu $$stage $(1) || status=1; done; exit $$status

gpu-check: .venv/installed-gpu
	$(call EVERY_STAGE)

gpu-rehearsal: pycuda
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(call EVERY_STAGE,--rehearse)

# A Python of the host's version, with its headers. The default comes from conda-forge.
GPU_PYTHON ?= build/python3.12/bin/python
gpu-pack: .venv/installed-dev $(filter build/%,$(GPU_PYTHON))
	wheels=build/pycuda-$$($(GPU_PYTHON) -c 'import sys; print(sys.implementation.cache_tag)') && \
	{ test -e $$wheels/pycuda-*.whl || .ci/build-pycuda $(GPU_PYTHON) $$wheels; } && \
	$(BIN)/python -m benchmarks.gpu.pack $(GPU_PYTHON) $$wheels/pycuda-*.whl build/gpu-pack

build/python3.12/bin/python:
	micromamba create --quiet --yes --prefix $(CURDIR)/build/python3.12 --channel conda-forge python=3.12 pip

# The workloads and the edge cases with every family of schedules, and whole jobs, on each of the other targets.
KERNEL_TESTS := tests/backends/test_traps.py tests/lowering/test_schedules.py tests/targets/test_toolchains.py
ON_A_DEVICE := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 -m gpu $(KERNEL_TESTS)

arm-check: build/arm/python
	build/arm/python -m pytest -m 'not gpu' $(KERNEL_TESTS) tests/backends/test_math.py \
		tests/lowering/test_gemm.py tests/lowering/test_attention.py
	QEMU_CPU=max build/arm/python -m pytest -k 'not x86' tests/lowering/test_narrow_types.py

build/arm/python: .venv/installed .ci/arm-python
	.ci/arm-python $(BIN)/python build/arm

# Tune MiniLM on Ray under conda-forge's Python, and serve from that database under glibc 2.28.
TRIALS ?= 2
MINILM := build/minilm/onnx/model.onnx
conda-check: build/conda/old-python
	build/conda/bin/hf download --quiet Xenova/all-MiniLM-L6-v2 onnx/model.onnx --local-dir build/minilm
	rm -f build/conda.db
	build/conda/bin/cinn-ray warm configs/minilm.toml --trials $(TRIALS) --db build/conda.db
	$< -m cinn_ray warm configs/minilm.toml --check --require tuned --db build/conda.db
	$< -m tests.targets.old_glibc $(MINILM) build/conda.db
	$< -m pytest -m 'not gpu' tests/backends/test_math.py tests/runtime/test_interrupts.py \
		tests/backends/test_libc.py::test_binaries_ask_for_nothing_that_glibc_2_28_lacks

build/conda/old-python: pyproject.toml
	.ci/conda-python build/conda

hip-check: .venv/installed-dev
	CINN_RAY_TEST_GPU=hip $(ON_A_DEVICE)

sycl-check: build/sycl/bin/icpx .venv/installed-dev
	$(BIN)/pip install --quiet --editable '.[sycl]'
	CINN_RAY_TEST_GPU=sycl SYCLCXX=$(CURDIR)/$< OCL_ICD_VENDORS=$(CURDIR)/build/sycl/etc/OpenCL/vendors \
	LD_LIBRARY_PATH=$(CURDIR)/build/sycl/lib $(ON_A_DEVICE)

build/sycl/bin/icpx:
	micromamba create --quiet --yes --prefix $(CURDIR)/build/sycl --channel conda-forge 'dpcpp_linux-64=2025.3' intel-opencl-rt

# Compare every family of transformers, and public models of about 4 GB in all, with transformers itself.
hub-check: .venv/installed-dev
	CINN_RAY_TEST_DOWNLOADS=1 CINN_RAY_TEST_ALL_CASES=1 $(BIN)/python -m pytest tests/frontends/hub

# Save the tests' models afresh with real Paddle, and one the size of BERT-base, and compare our kernels with it.
paddle-check: build/paddle-venv/installed .venv/installed-dev
	rm -rf build/paddle
	build/paddle-venv/bin/python -W ignore tests/frontends/paddle/save_models.py build/paddle
	CINN_RAY_TEST_PADDLE_MODELS=build/paddle $(BIN)/python -m pytest tests/frontends/paddle

build/paddle-venv/installed:
	$(PYTHON) -m venv build/paddle-venv
	build/paddle-venv/bin/pip install --quiet 'paddlepaddle>=3.3,<4'
	touch $@

# PyCUDA without a CUDA toolkit. Takes three minutes, once.
pycuda: build/pycuda/built .venv/installed-dev
	$(BIN)/pip install --quiet build/pycuda/*.whl

build/pycuda/built:
	.ci/build-pycuda $(PYTHON) build/pycuda
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/installed-gpu: .venv/installed-dev
	@test -e /dev/nvidiactl || { echo "make gpu-check needs an NVIDIA GPU. make test emulates one." >&2; exit 1; }
	$(MAKE) pycuda
	$(BIN)/pip install --quiet --editable '.[bench,cuda]' torch
	touch $@
