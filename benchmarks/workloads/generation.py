"""Time SmolLM2's tokens in a session, beside onnxruntime, OpenVINO and llama.cpp in the same precision.

    python generation.py --work DIR [--forms float32,bf16,int4] [--trials N]

Needs what whole_models.py needs, and `gguf` and `llama-cpp-python`, the last built from source for this machine. Each
engine reads a prompt and then 24 tokens one at a time, and a cell is the best median of any round. An error is the
last logits' distance from those of onnxruntime in float32, relative to their length.

"hub" is the checkpoint, whose bfloat16 weights cinn-ray keeps as they are. "onnx" is its export, with weights of
float32 or of 4 bits. onnxruntime and OpenVINO run that export and keep the cache in their own tensors. For bf16,
OpenVINO gets 16-bit weights, and onnxruntime, which has no such products, stays in float32.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from gguf_file import write_gguf
from whole_models import THREADS, precision_of, prepare, process
from zoo import MODELS

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTHS, TIMED = (30, 1000), 24
Step = Callable[[np.ndarray, int], np.ndarray]  # It takes new tokens and the number before them, and gives logits.
step: Step  # In an engine's process.


def in_session(model: str | Path, work: Path, form: str) -> Step:
    import cinn_ray

    loaded = cinn_ray.load(model, work / "kernels.db", "cpu", "error", **precision_of(form))
    session = loaded.session()

    def run(tokens: np.ndarray, past: int) -> np.ndarray:
        session.truncate(past)
        return session.run({"input_ids": tokens[None]})[loaded.output_names[0]][0, -1]

    return run


def with_past(infer: Callable[[dict, list], tuple[np.ndarray, list]], wrap: Callable) -> Step:
    """The loop over an export's past and present. `wrap` makes one of the engine's tensors."""
    cache: list = []

    def run(tokens: np.ndarray, past: int) -> np.ndarray:
        if not past:
            cache[:] = [wrap(values) for name, values in MODELS["smollm2"].feeds(1, 1, 0).items() if "past" in name]
        places = np.arange(past + len(tokens))
        feeds = {"input_ids": tokens, "attention_mask": np.ones_like(places), "position_ids": places[past:]}
        logits, cache[:] = infer({name: wrap(values[None]) for name, values in feeds.items()}, cache)
        return logits[0, -1]

    return run


def onnxruntime(path: Path, work: Path, form: str) -> Step:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = ort.InferenceSession(path, options)

    def infer(feeds: dict, cache: list) -> tuple[np.ndarray, list]:
        logits, *present = session.run_with_ort_values(None, feeds | {f"past{n}": it for n, it in enumerate(cache)})
        return logits.numpy(), present

    return with_past(infer, ort.OrtValue.ortvalue_from_numpy)


def openvino(path: Path, work: Path, form: str) -> Step:
    import openvino as ov

    core = ov.Core()
    if form == "bf16":
        ov.save_model(core.read_model(path), path := work / "smollm2-16.xml", compress_to_fp16=True)
    has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    hints = {"INFERENCE_PRECISION_HINT": "bf16" if form == "bf16" and has_bf16 else "f32"}
    compiled = core.compile_model(path, "CPU", hints | {"INFERENCE_NUM_THREADS": THREADS})
    requests = [compiled.create_infer_request() for _ in range(2)]  # Each reads the other's present where it lies.

    def infer(feeds: dict, cache: list) -> tuple[np.ndarray, list]:
        requests.reverse()
        requests[0].set_tensors(feeds | {f"past{n}": it for n, it in enumerate(cache)})
        requests[0].start_async()
        requests[0].wait()
        logits, *present = requests[0].output_tensors
        return logits.data, present

    return with_past(infer, ov.Tensor)


def llama_cpp(path: Path, work: Path, form: str) -> Step:
    import llama_cpp as llama

    parameters = llama.llama_context_default_params()
    parameters.n_ctx = parameters.n_batch = 2048
    parameters.n_threads = parameters.n_threads_batch = THREADS
    llama._logger.set_verbose(False)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(work / f"smollm2-{form}.gguf"), llama.llama_model_default_params())
    context = llama.llama_init_from_model(model, parameters)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def run(tokens: np.ndarray, past: int) -> np.ndarray:
        if not past:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
        ids = (llama.llama_token * len(tokens))(*tokens.tolist())
        if status := llama.llama_decode(context, llama.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError(f"llama_decode gave {status}")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,))

    return run


ENGINES = {
    "hub": lambda path, work, form: in_session(f"hf://{REPO}", work, form),
    "onnx": in_session,
    "onnxruntime": onnxruntime,
    "openvino": openvino,
    "llama.cpp": llama_cpp,
}


def start(name: str, path: Path, work: Path, form: str) -> None:
    global step
    step = ENGINES[name](path, work, form)


def decode(length: int) -> tuple[float, np.ndarray]:
    """The median time of the tokens around this one, and the last logits."""
    tokens, times = np.random.default_rng(0).integers(1000, 20000, length + TIMED // 2), []
    step(tokens[:-TIMED], 0)
    for past in range(len(tokens) - TIMED, len(tokens)):
        began = time.perf_counter()
        logits = step(tokens[past : past + 1], past)
        times.append(time.perf_counter() - began)
    time.sleep(0.2)  # Until its threads have stopped spinning.
    return statistics.median(times), np.array(logits)


def engine(*setup: object) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"), start, setup)


def prepare_files(form: str, work: Path, trials: int | None) -> tuple[Path, Path]:
    import cinn_ray

    with process() as writer:
        plain, path, _ = writer.submit(prepare, "smollm2", form, work).result()
        if not (work / f"smollm2-{form}.gguf").exists():
            writer.submit(write_gguf, REPO, form, work / f"smollm2-{form}.gguf").result()
    models = {path: "length"} | ({} if form == "int4" else {f"hf://{REPO}": "sequence"})
    for model, new in models.items():
        ranges = {"batch": (1, 1), new: (1, 1), "past": (1, 1023), "total": (2, 1024)}
        cinn_ray.warm(model, ranges, ["cpu"], work / "kernels.db", trials, **precision_of(form))
    return plain, path


def measure(form: str, plain: Path, path: Path, work: Path, rounds: int) -> None:
    with engine("onnxruntime", plain, work, "") as oracle:
        wanted = {length: oracle.submit(decode, length).result()[1] for length in LENGTHS}
    names, best = [name for name in ENGINES if (name, form) != ("hub", "int4")], {}
    with ExitStack() as stack:
        engines = {name: stack.enter_context(engine(name, path, work, form)) for name in names}
        for length in LENGTHS:
            runs = [{name: it.submit(decode, length).result() for name, it in engines.items()} for _ in range(rounds)]
            best[length] = {name: min(run[name][0] for run in runs) for name in names}
            print(f"{form or 'float32'}, token {length}")
            peer = min(best[length][name] for name in names[-3:])
            for name, seconds in best[length].items():
                error = np.linalg.norm(runs[0][name][1] - wanted[length]) / np.linalg.norm(wanted[length])
                growth = seconds / best[LENGTHS[0]][name]
                print(
                    f"  {name:12}{1e3 * seconds:6.2f} ms  {peer / seconds:.2f}x the fastest peer  "
                    f"{growth:.2f}x token {LENGTHS[0]}  error {error:.0e}",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--forms", default="float32,bf16,int4")
    parser.add_argument("--rounds", type=int, default=3, help="with 0, only write the files and warm them")
    parser.add_argument("--trials", type=int)
    args = parser.parse_args()
    (work := args.work.resolve()).mkdir(parents=True, exist_ok=True)
    for form in args.forms.replace("float32", "").split(","):
        files = prepare_files(form, work, args.trials)
        if args.rounds:
            measure(form, *files, work, args.rounds)


if __name__ == "__main__":
    main()
