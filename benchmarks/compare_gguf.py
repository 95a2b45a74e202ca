"""`logprobe compare` beside `llama-perplexity --kl-divergence`, on the same tokens.

    python benchmarks/compare_gguf.py [CHARACTERS] [WINDOW]

Compares SmolLM2 in float32 with its Q8_0 and Q4_K_M files on the start of WikiText-2, and then
measures the memory for a text four times as long. Needs llama.cpp's programs on PATH.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.gguf_files import smol_gguf
from support.server import LOGPROBE, SHARED

FIGURES = re.compile(
    r"Mean PPL\(\w+\) +:|(Mean|Median|Maximum|99.[09]%) +KLD|(Mean|RMS) +Δp|Same top"
)
THREADS = os.environ.get("OMP_NUM_THREADS", str(os.cpu_count()))


def timed(*command):
    """The output, the seconds, the seconds of processor time, and the peak memory in MB."""
    began = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        said = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(said)
    return said, time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10


def main(folder, characters=30_000, window=512):
    whole = (SHARED / "data/wikitext2/test_head.txt").read_text(encoding="utf-8")
    (text := folder / "text.txt").write_text(whole[:characters], encoding="utf-8")
    f32, q8, q4, logits = smol_gguf(), smol_gguf("q8_0"), folder / "q4_k_m.gguf", folder / "logits"
    timed("llama-quantize", f32, q4, "Q4_K_M", THREADS)
    theirs = [
        "llama-perplexity",
        "-f",
        text,
        "-c",
        window,
        "-t",
        THREADS,
        "--kl-divergence-base",
        logits,
    ]
    ours = ["--halves", "--window", window, "--threads", THREADS]
    _, *first = timed(*theirs, "-m", f32)
    for model in (q8, q4):
        _, *second = timed(*theirs, "-m", model, "--kl-divergence")
        # A build with BLAS multiplies batches of 32 tokens or more in float32, which hides the
        # part of the error that comes from quantised activations.
        said, *_ = timed(*theirs, "-m", model, "--kl-divergence", "-ub", 16)
        print(f"\n== {model.name}", *filter(FIGURES.match, said.splitlines()), sep="\n")
        wall, cpu = first[0] + second[0], first[1] + second[1]
        print(f"llama-perplexity, both passes: {wall:.1f} s, {cpu:.1f} s of CPU")
        said, wall, cpu, peak = timed(LOGPROBE, "compare", f32, model, text, *ours)
        print(said.partition("\n± is")[0])
        print(f"logprobe compare: {wall:.1f} s, {cpu:.1f} s of CPU, {peak} MB", flush=True)
    text.write_text(whole[: 4 * characters], encoding="utf-8")
    print(f"four times the text: {timed(LOGPROBE, 'compare', f32, q4, text, *ours)[3]} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(int, sys.argv[1:]))
