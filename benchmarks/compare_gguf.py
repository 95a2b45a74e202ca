"""`logprobe compare` beside `llama-perplexity --kl-divergence`, on the same tokens.

    python benchmarks/compare_gguf.py [CHARACTERS] [WINDOW]

Compares SmolLM2 in float32 with its Q8_0 and Q4_K_M files on the start of WikiText-2, and then
measures the memory for a text a quarter as long and one four times as long. Needs llama.cpp's
programs, on PATH or where `make test` puts them.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.gguf_files import smol_gguf
from support.server import LOGPROBE, SHARED

FIGURES = re.compile(
    r"Mean PPL\(\w+\) +:|(Mean|Median|Maximum|99.[09]%) +KLD|(Mean|RMS) +Δp|Same top"
)
PROGRAMS = Path(__file__).resolve().parents[1] / ".programs/bin"
THREADS = os.environ.get("OMP_NUM_THREADS", str(os.cpu_count()))


class Run(NamedTuple):
    said: str
    seconds: float
    cpu_seconds: float
    peak_mb: int


def timed(*command):
    began = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        said = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(said)
    cpu = usage.ru_utime + usage.ru_stime
    return Run(said, time.perf_counter() - began, cpu, usage.ru_maxrss >> 10)


def show(name, *runs):
    wall, cpu = sum(run.seconds for run in runs), sum(run.cpu_seconds for run in runs)
    peak = max(run.peak_mb for run in runs)
    print(f"{name}: {wall:.1f} s, {cpu:.1f} s of CPU, {peak:,} MB", flush=True)


def main(folder, characters=30_000, window=512):
    whole = (SHARED / "data/wikitext2/test_head.txt").read_text(encoding="utf-8")
    (text := folder / "text.txt").write_text(whole[:characters], encoding="utf-8")
    f32, q8, q4, logits = smol_gguf(), smol_gguf("q8_0"), folder / "q4_k_m.gguf", folder / "logits"
    timed("llama-quantize", f32, q4, "Q4_K_M", THREADS)

    def theirs(model, *flags):
        shared = ["-f", text, "-c", window, "-t", THREADS, "--kl-divergence-base", logits]
        return timed("llama-perplexity", "-m", model, *shared, *flags)

    def ours(model):
        flags = ["--halves", "--window", window, "--threads", THREADS]
        return timed(LOGPROBE, "compare", f32, model, text, *flags)

    first = theirs(f32)
    print(f"llama-perplexity's file of logits: {logits.stat().st_size >> 20:,} MB")
    for model in (q8, q4):
        # A build with BLAS multiplies batches of 32 tokens or more in float32, which hides the
        # part of the error that comes from quantised activations.
        second, alike = (
            theirs(model, "--kl-divergence"),
            theirs(model, "--kl-divergence", "-ub", 16),
        )
        found = ours(model)
        print(f"\n== {model.name}", *filter(FIGURES.match, alike.said.splitlines()), sep="\n")
        print(found.said.partition("\n± is")[0])
        show("llama-perplexity, both passes", first, second)
        show("the same with -ub 16, whose figures are above", first, alike)
        show("logprobe compare", found)
    print("\n== Memory against the length of the text")
    for length in (characters // 4, characters, 4 * characters):
        text.write_text(whole[:length], encoding="utf-8")
        show(f"{len(whole[:length]):,} characters", found if length == characters else ours(q4))


if __name__ == "__main__":
    os.environ["PATH"] += f"{os.pathsep}{PROGRAMS}"
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(int, sys.argv[1:]))
