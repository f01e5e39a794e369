"""Run one stage of the checks and measurements on a GPU. It exits with 1 if a result is wrong or some work failed."""

import argparse
import importlib
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

# For each stage its module, its function and its seconds. Unpacking and stopping add up to 15 s to each.
STAGES = {
    "correctness": ("correctness", "run_tests", 190),
    "models": ("models", "compare_models", 510),
    "tuning": ("models", "tune_minilm", 230),
    "groups": ("groups", "compare_groups", 320),
    "decoding": ("decoding", "compare_decoding", 360),
    "pytorch": ("pytorch", "compare_back_ends", 550),
}
_REHEARSAL_SECONDS = 1800


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser("benchmarks.gpu", description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT", "build/gpu"), help="default: $OUT, or this")
    parser.add_argument("--seconds", type=float, help="in place of the stage's own budget")
    parser.add_argument("--only", default="", help="only the cases or tests whose names contain this")
    parser.add_argument("--rehearse", action="store_true", help="on an emulated GPU, with tiny models and shapes")
    args = parser.parse_args()
    module, function, seconds = STAGES[args.stage]
    seconds = args.seconds or (_REHEARSAL_SECONDS if args.rehearse else seconds)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are stopped too.
    # Both libraries would otherwise report to their makers. The imports below take seconds, which count.
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    from benchmarks.gpu.device import Device, EmulatedDevice
    from benchmarks.gpu.report import Report
    from benchmarks.gpu.stage import Stage

    run = getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)
    device = EmulatedDevice() if args.rehearse else Device()
    facts = device.describe()
    report = Report(args.out.absolute(), args.stage, device.is_emulated, start)
    report.add("host", ", ".join(f"{name} {value}" for name, value in facts.items()), **facts)
    with tempfile.TemporaryDirectory(prefix="cinn-ray-stage-") as work:
        run(Stage(device, report, Path(work), start + seconds, args.only))
    sys.exit(report.finish())


if __name__ == "__main__":
    main()
