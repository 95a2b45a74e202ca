"""What each step of docs/labels.md gains on Banking77.

    python benchmarks/banking77.py FOLDER [STEP ...]  # any of STEPS; by default all

Writes 200 random rows of the test split to FOLDER/tickets.csv, and the other rows to solved.csv.
One of those for each label goes to examples.csv, and three to more.csv. Each step is then scored,
and checked with and without calibration.
"""

import csv
import random
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.server import LOGPROBE, SHARED

DATA = SHARED / "data/banking77"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["--reword", "--no-chat", "--template", r"Customer message: {text}\nTopic:"]
STEPS = {
    "codes": [],
    "words": WORDS,
    "examples": [*WORDS, "--examples", "examples.csv"],
    "more": [*WORDS, "--examples", "more.csv"],
    "similar": [*WORDS, "--examples", "solved.csv", "--shots", "8"],
    "base": [*WORDS, "--examples", "examples.csv"],
}


def write_tables(folder):
    with (DATA / "test.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    by_label = {}
    for row in rows[200:]:
        by_label.setdefault(row["category"], []).append(row)
    tables = {"tickets.csv": rows[:200], "solved.csv": rows[200:]}
    for name, count in (("examples.csv", 1), ("more.csv", 3)):
        tables[name] = [row for same in by_label.values() for row in same[-count:]]
        random.Random(0).shuffle(tables[name])
    for name, some in tables.items():
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, ["text", "category"])
            writer.writeheader()
            writer.writerows(some)


def main(folder, steps):
    folder.mkdir(exist_ok=True)
    write_tables(folder)

    def run(*arguments):
        subprocess.run([LOGPROBE, *arguments], cwd=folder, check=True)

    for step in steps:
        output = f"{step}.parquet"
        if not (folder / output).exists():
            labels = ["--labels-file", DATA / "categories.json"]
            model = SMOL.removesuffix("-Instruct") if step == "base" else SMOL
            run("score", model, "tickets.csv", *labels, *STEPS[step], "--output", output)
        for flags in ([], ["--calibrate"]):
            print(f"\n== {step}", *flags, flush=True)
            run("evaluate", output, "--gold", "category", *flags)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or STEPS)
