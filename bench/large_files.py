"""Time and memory of the commands on large generated files: python bench/large_files.py [CASE ...]

Each case writes its files to a temporary folder (see TMPDIR), runs one command once, prints a line of JSON and removes
the files. `own_mb` is the process's peak anonymous memory. `resident_mb` adds the pages of mapped files, which the
system takes back when it needs them. Linux only.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.support import random_checkpoint

DIM = 512
RNG = np.random.default_rng(0)


def write_rows(path, count, dtype=np.float32):
    """Writes random rows, which repeat after a while so that they are quick to make."""
    block = (RNG.standard_normal((50_021, DIM), np.float32) / DIM**0.5 + 0.02).astype(dtype)
    with path.open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (count, DIM)}
        np.lib.format.write_array_header_1_0(file, header)
        for first in range(0, count, len(block)):
            file.write(block[: count - first].data)


def write_lines(path, form, *columns, header=""):
    with path.open("w") as file:
        file.write(header)
        for first in range(0, len(columns[0]), 1 << 20):
            file.writelines(map(form.format, *(column[first : first + (1 << 20)].tolist() for column in columns)))


def write_model(folder):
    random_checkpoint(dim=DIM).save(folder / "model.safetensors")
    return folder / "model.safetensors"


def write_pairs(folder):
    """Writes pairs in random order, with IJB-C's sizes: 3,531 gallery templates, 19,593 probes, 15,658,489 pairs."""
    subjects = np.concatenate([np.arange(3531), RNG.integers(3531, size=19_593)])
    others = RNG.integers([[0], [3531]], [[3531], [len(subjects)]], (2, 15_658_489 - 19_593))
    left, right = np.concatenate([[subjects[3531:], np.arange(3531, len(subjects))], others], axis=1)
    write_lines(folder / "pairs.txt", "{} {} {}\n", left, right, (subjects[left] == subjects[right]).astype(int))
    return subjects


def pairs(folder):
    """One set of vectors on 15.7 million pairs, with the bootstrap."""
    subjects = write_pairs(folder)
    vectors = RNG.normal(size=(3531, DIM))[subjects] + 2 * RNG.normal(size=(len(subjects), DIM))
    np.savez(folder / "V.npz", vectors=vectors.astype(np.float32), template_id=np.arange(len(subjects)))
    return "evaluate", folder / "V.npz", "--pairs", folder / "pairs.txt"


def ijb(folder):
    """The same pairs from 469,375 rows: CoNAN and both baselines."""
    subjects, rows = write_pairs(folder), np.arange(469_375)
    owners = rows * len(subjects) // len(rows)
    write_rows(folder / "X.npy", len(rows))
    columns = owners, subjects[owners], (owners < 3531).astype(int), rows // 4
    write_lines(folder / "X.csv", "{},{},{},{}\n", *columns, header="template_id,subject_id,role,media_id\n")
    return "evaluate", write_model(folder), folder / "X.npy", "--pairs", folder / "pairs.txt", "--backend", "cpu"


def match(folder):
    """1,000 probes against a million gallery templates."""
    for name, count in (("P", 1000), ("G", 1_000_000)):
        write_rows(folder / "rows.npy", count)
        ids, vectors = np.char.add(name, np.arange(count).astype("U7")), np.load(folder / "rows.npy", mmap_mode="r")
        np.savez(folder / f"{name}.npz", vectors=vectors, template_id=ids, subject_id=ids, fingerprint=1)
    return "match", folder / "P.npz", folder / "G.npz", "-o", folder / "matches.csv"


def aggregate(folder):
    """10 GB of float16: 9.8 million rows in templates of 12."""
    rows = np.arange(10**10 // (2 * DIM))
    write_rows(folder / "X.npy", len(rows), np.float16)
    columns = rows // 12, rows // 60, rows // 12 % 2, rows // 4
    write_lines(folder / "X.csv", "t{},s{},{},m{}\n", *columns, header="template_id,subject_id,role,media_id\n")
    return "aggregate", folder / "X.npy", "--model", write_model(folder), "--backend", "cpu", "-o", folder / "out.npz"


def measure(arguments):
    started, peaks = time.perf_counter(), {"RssAnon": 0, "VmRSS": 0}
    process = subprocess.Popen([sys.executable, "-m", "conan_cli", *arguments], stdout=sys.stderr)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        for name, kilobytes in re.findall(r"(RssAnon|VmRSS):\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peaks[name] = max(peaks[name], int(kilobytes) * 1024 // 10**6)
        time.sleep(0.01)
    _, status, usage = ended
    if status:
        sys.exit(f"{arguments[0]} failed")
    seconds = {"wall_s": round(time.perf_counter() - started, 1), "cpu_s": round(usage.ru_utime + usage.ru_stime, 1)}
    return seconds | {"own_mb": peaks["RssAnon"], "resident_mb": peaks["VmRSS"]}


if __name__ == "__main__":
    cases = {case.__name__: case for case in (pairs, ijb, match, aggregate)}
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory(prefix="conan-bench-") as folder:
            print(json.dumps({"case": name, **measure(cases[name](Path(folder)))}), flush=True)
