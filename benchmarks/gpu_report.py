"""Checks the GPU path on this machine's card, times it, and writes a report.

    make gpu-report [ARGS="--shapes llama-3.1-8b --output report.md"]

The weights are random and the ids synthetic, so it needs no download, and only torch, triton,
transformers and numpy. The exit status is 1 if a check failed.
"""

import argparse
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import torch
from gpu_speed import SHAPES, limits, speed_section

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

_MOST_PROCESSES = 14
_PROCESS_BYTES = 3 * 2**30


def run_check(name, argument):
    """Gives the failure, or None."""
    from support import gpu_checks

    torch.set_num_threads(1)
    try:
        getattr(gpu_checks, name)(argument)
    except Exception:
        return traceback.format_exc(limit=-3)
    return None


def run_checks():
    """Each check's failure or None. They run side by side, since compiling takes most time."""
    from support.gpu_checks import FAMILIES, REAL_HEADS

    checks = [("check_rows", size) for size in (131, 151_936)]
    checks += [(name, one) for name in ("check_repeatable", "check_rounding") for one in REAL_HEADS]
    checks += [("check_adapters", one) for one in ("llama", "gemma4", "qwen3_5", "lfm2", "phi3")]
    checks += [("check_whole_rows", "llama")]
    checks += [("check_family", family) for family in FAMILIES]
    # So that asking for a GPU while importing does not spoil it for the forked processes.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "transformers.modeling_utils"])
    count = min(os.cpu_count(), _MOST_PROCESSES, torch.cuda.mem_get_info()[0] // _PROCESS_BYTES)
    # A process for each check, since a fault on the device fails all that follows it.
    with ProcessPoolExecutor(max(count, 1), context, max_tasks_per_child=1) as pool:
        return dict(zip(checks, pool.map(run_check, *zip(*checks, strict=True)), strict=True))


def checks_section(failures):
    lines = ["## Checks", "", "| Check | Of | Result |", "|---|---|---|"]
    for (name, argument), failure in failures.items():
        lines.append(f"| `{name}` | {argument} | {'FAILED' if failure else 'passed'} |")
    for (name, argument), failure in failures.items():
        lines += ["", f"`{name}` of {argument}:", "", "```", failure, "```"] if failure else []
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=["llama-3.1-8b"])
    parser.add_argument("--no-checks", action="store_true")
    parser.add_argument("--repeatable", action="store_true", help="time that mode too")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU.")

    def report(lines):
        print(text := "\n".join([*lines, "", ""]), end="", flush=True)
        with args.output.open("a") as file:
            file.write(text)

    args.output.write_text("")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    report([f"# logprobe on {torch.cuda.get_device_name()}", "", libraries])
    failures = {} if args.no_checks else run_checks()
    if failures:
        report(checks_section(failures))
    flops, bandwidth = limits()
    report([f"The card's limits: {flops / 1e12:.0f} TFLOP/s and {bandwidth / 1e9:.0f} GB/s."])
    for shape in args.shapes:
        report(speed_section(shape, flops, bandwidth, args.repeatable))
    sys.exit(any(failures.values()))


if __name__ == "__main__":
    main()
