"""The CPU engine as part of a process: other processors, the compile cache, threads, forks, Ctrl-C and memory."""

import gc
import os
import platform
import shutil
import subprocess
import sys
import textwrap
import tracemalloc
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import conan_kernels
from conan_engine import Engine, statistics
from conan_engine.backends import cpu
from conan_engine.checkpoint import Checkpoint
from conan_engine.templates import MAX_ROWS, Templates
from conan_export.onnx import export_onnx
from conan_kernels.cpu import compiler, program
from conan_kernels.cpu.buffers import BufferPool
from conan_kernels.cpu.rows import locate_rows
from helpers import cases
from helpers.support import ROOT, assert_statistics_match, faces

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parent
AVX2 = "+avx,+avx2,+fma,+bmi,+bmi2,+sse4.2"
PRELUDE = """
import os, signal, sys, threading
import numpy as np
from conan_engine import Engine
engine = Engine.load(sys.argv[1], "onnx" if sys.argv[1].endswith(".onnx") else "cpu")
rows = np.random.default_rng(0).random((600, 20, 128), np.float32)
rows[:, 0] *= 2
expected = engine.aggregate(rows, role="probe").vectors
def is_right():
    return np.array_equal(engine.aggregate(rows, role="probe").vectors, expected)
"""


def python(*arguments, **environment):
    done = subprocess.run([sys.executable, *map(str, arguments)], env=os.environ | environment, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode().strip()


@pytest.fixture
def with_engine(model_file):
    """Runs a script in a process that has an engine and four threads, and returns what it printed."""
    path = model_file(dim=128)[0]
    return lambda script: python("-c", PRELUDE + textwrap.dedent(script), path, NUMBA_NUM_THREADS="4")


@pytest.mark.skipif(platform.machine() != "x86_64" or "avx2" not in compiler.FEATURES, reason="needs x86 with AVX2")
@pytest.mark.parametrize(("name", "features", "lanes"), [("haswell", AVX2, 8), ("x86-64", "+sse2", 4)])
def test_other_instruction_sets(name, features, lanes):
    script = (
        f"import pytest, conan_kernels.cpu.compiler as c; assert c.LANES == {lanes}; raise SystemExit(pytest.main())"
    )
    arguments = ("-q", "-p", "no:cacheprovider", TESTS / "test_cpu_kernels.py")
    assert " passed" in python("-c", script, *arguments, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)


def test_a_second_process_compiles_nothing_and_needs_no_torch(model_file, with_engine):
    Engine.load(model_file(dim=128)[0], "cpu")
    script = """
        from conan_kernels.cpu.rows import fill_table
        from conan_kernels.cpu.jobs import prepare_job
        from conan_kernels.cpu.schedule import run_job
        rows.flags.writeable = False
        assert is_right()
        counts = [(len(f.signatures), len(f.stats.cache_misses)) for f in (fill_table, prepare_job, run_job)]
        print(counts, "torch" in sys.modules)
    """
    assert with_engine(script) == "[(1, 0), (1, 0), (1, 0)] False"


@pytest.fixture
def copied_package(tmp_path):
    """Copies the kernels and adds a tiny one. Returns the folder, and a call that prints its result and cache hits."""
    folder = tmp_path / "conan_kernels" / "cpu"
    shutil.copytree(Path(conan_kernels.__file__).parent, folder.parent, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "constant.py").write_text("VALUE = 1\n")
    (folder / "tiny.py").write_text(
        "from .compiler import entry_point\nfrom .constant import VALUE\n"
        "@entry_point()\ndef tiny():\n    return VALUE\n"
    )
    script = "from conan_kernels.cpu.tiny import tiny; print(tiny(), len(tiny.stats.cache_hits))"
    base = {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path / "home")}
    return folder, lambda **environment: python("-B", "-c", script, **base | environment)


def test_the_cache_survives_neither_an_edit_elsewhere_nor_another_processor(copied_package):
    folder, run = copied_package
    assert [run(), run(), run(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")] == ["1 0", "1 1", "1 0"]
    (folder / "constant.py").write_text("VALUE = 2\n")
    assert run() == "2 0"


def test_a_damaged_cache_is_compiled_again(copied_package):
    folder, run = copied_package
    assert run() == "1 0"
    for damage in (lambda _: b"", lambda whole: whole[:-50], lambda whole: whole[:900] + whole[:899:-1]):
        for file in (folder / "__pycache__").iterdir():
            file.write_bytes(damage(file.read_bytes()))
        assert [run(), run()] == ["1 0", "1 1"]


def test_a_full_disk_only_disables_the_cache(copied_package):
    folder, run = copied_package
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"  # as on a full disk
    (folder / "constant.py").write_text(limit + "VALUE = 1\n")
    assert [run(), run()] == ["1 0", "1 0"] and not list((folder / "__pycache__").iterdir())


def test_a_package_folder_that_cant_be_written(copied_package):
    folder, run = copied_package
    (folder / "__pycache__").touch()  # a file with the folder's name stops root too
    assert [run(), run()] == ["1 0", "1 1"]
    assert run(XDG_CACHE_HOME=str(folder / "__pycache__")) == "1 0"


def test_any_number_of_threads_gives_the_same_bits(model_file):
    script = PRELUDE + "long = engine.aggregate(rows.reshape(2, -1, 128), role=[0, 1])\n"
    script += "print(expected.tobytes().hex(), long.vectors.tobytes().hex(), long.weights.packed.tobytes().hex())"
    outputs = {python("-c", script, model_file(dim=128)[0], NUMBA_NUM_THREADS=count) for count in ("1", "7")}
    assert len(outputs) == 1


def test_a_forked_child_gets_threads_of_its_own(with_engine):
    script = """
        threading.Thread(target=lambda: [is_right() for _ in range(20)]).start()
        if (child := os.fork()) == 0:
            os._exit(0 if is_right() and threading.active_count() == 4 else 1)
        print(os.waitpid(child, 0)[1], is_right())
    """
    assert with_engine(script) == "0 True"


def test_the_engine_is_right_after_ctrl_c(with_engine):
    script = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        answers = []
        for delay in np.linspace(1e-5, 4e-3, 40):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    engine.aggregate(rows, role="gallery")
            except KeyboardInterrupt:
                answers.append(is_right())
        print(sum(answers))
    """
    assert with_engine(script) == "40"


def test_no_reference_to_the_input_is_kept(model_file):
    engine = Engine.load(model_file(dim=128)[0], "cpu")
    rows = faces(np.random.default_rng(0), 4, 128)
    watcher = weakref.ref(rows)
    engine.aggregate([rows], role="probe")
    del rows
    assert watcher() is None


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_interrupted_job_keeps_its_rows_alive(model_file, monkeypatch, dtype):
    engine, held, watchers = Engine.load(model_file(dim=128)[0], "cpu"), [], []

    def watch(arrays, *others):
        watchers[:] = [weakref.ref(array if array.base is None else array.base) for array in arrays]
        return locate_rows(arrays, *others)

    def interrupt(work, _threads):
        held.append(work)  # as a pool thread would
        raise KeyboardInterrupt

    monkeypatch.setattr(cpu, "locate_rows", watch)
    monkeypatch.setattr(program, "THREADS", 2)
    monkeypatch.setattr(program, "run_parallel", interrupt)
    with suppress(KeyboardInterrupt):
        engine.aggregate([np.ones((2000, 128), dtype) for _ in range(3)], role="probe")
    gc.collect()
    assert held and all(watcher() is not None for watcher in watchers)
    held.clear()
    assert all(watcher() is None for watcher in watchers)


def peak_memory(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_longest_template(model_file):
    """Repeating a template's rows changes only attention, so without it a short one gives the right answer."""
    path, checkpoint = model_file(dim=64, summary=["token", "max", "min", "mean", "var", "mode", "median"])
    rng = np.random.default_rng(0)
    short = faces(rng, 256, 64)
    short[:2] = short[2]
    order = rng.permutation(MAX_ROWS) % len(short)
    rows, engine = short[order], Engine.load(path, "cpu")
    result, peak = peak_memory(lambda: engine.aggregate([rows], role="probe"))
    [(vector, weights)] = cases.oracle_answers(checkpoint, [short], ["probe"])
    assert np.linalg.norm(result.vectors[0] - vector) <= 1e-5
    np.testing.assert_allclose(result.weights[0] * (MAX_ROWS / len(short)), weights[order], rtol=1e-4)
    assert peak <= 1.5 * rows.nbytes
    assert_statistics_match(statistics([rows[:, :16]]), [short[:, :16]])


def test_a_long_float16_template_isnt_copied(model_file):
    engine = Engine.load(model_file(dim=128)[0], "cpu")
    rows = faces(np.random.default_rng(0), 20_000, 128).astype(np.float16)
    assert peak_memory(lambda: engine.aggregate([rows], role="probe"))[1] <= 1.5 * rows.nbytes


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("form", ["list", "packed", "padded", "joined", "list with one float64"])
def test_rows_are_read_in_place(model_file, monkeypatch, form, dtype):
    engine, lengths = Engine.load(model_file(dim=128)[0], "cpu"), np.full(100, 100)
    packed = np.frombuffer(b"." + np.ones((10_000, 128), dtype).tobytes(), dtype, offset=1).reshape(-1, 128)
    listed = np.split(packed, 100)
    given = {
        "list": [(listed, None)],
        "packed": [(packed, lengths)],
        "padded": [(packed.reshape(100, 100, 128), lengths - 1)],
        "joined": [(listed, None), (packed.astype(np.float16), lengths), (packed[None].astype(np.float32), [500])],
        "list with one float64": [([*listed[:50], listed[50].astype(np.float64), *listed[51:]], None)],
    }[form]

    def call():
        return engine.run(Templates.join([Templates.read(*part, "probe", 128) for part in given]))

    monkeypatch.setattr(program, "_SCRATCH", BufferPool())
    call()  # allocates the scratch memory
    monkeypatch.setattr(cpu, "_ROW_COPIES", BufferPool())  # or a copy could reuse an earlier call's buffer
    outputs, peak = peak_memory(call)
    assert not outputs.status.any() and peak - outputs.vectors.nbytes - outputs.weights.nbytes < packed.nbytes / 20


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_memory_doesnt_grow_with_the_number_of_templates(model_file, dtype):
    engine = Engine.load(model_file(dim=128)[0], "cpu")
    rows = faces(np.random.default_rng(0), 16, 128).astype(dtype)

    def beyond_the_result(count):
        batch = np.broadcast_to(rows, (count, *rows.shape))
        result, peak = peak_memory(lambda: engine.aggregate(batch, role="probe"))
        return peak - result.vectors.nbytes - result.weights.packed.nbytes

    assert beyond_the_result(4000) + 64 * 20_000 >= beyond_the_result(20_000)


@pytest.mark.parametrize("backend", ["cpu", "onnx"])
def test_a_burst_of_threads_leaves_no_memory_behind(model_file, backend):
    path = model_file(dim=128)[0]
    if backend == "onnx":
        path = export_onnx(Checkpoint.load(path), path.with_name("burst.onnx")).path
    script = """
        import psutil
        templates, start = list(rows[: int(sys.argv[2])]), threading.Barrier(64)
        def call():
            start.wait()
            assert np.array_equal(engine.aggregate(templates, role="probe").vectors, expected[: len(templates)])
        before, threads = psutil.Process().memory_info().rss, [threading.Thread(target=call) for _ in range(64)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(psutil.Process().memory_info().rss - before >> 20)
    """
    count = {"cpu": 600, "onnx": 256}[backend]  # ONNX Runtime gets at most 256 templates at a time
    grown = int(
        python("-c", PRELUDE + textwrap.dedent(script), path, count, NUMBA_NUM_THREADS="4", MALLOC_ARENA_MAX="16")
    )
    assert grown < {"cpu": 80, "onnx": 400}[backend]  # MiB; one call works in about 12 and 30


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_what_other_calls_left_in_the_buffers_changes_nothing(model_file, precision):
    engine = Engine.load(model_file(dim=75, heads=5, hidden=[50, 33])[0], "cpu", precision)
    templates = [faces(np.random.default_rng(length), length, 75) for length in (1, 7, 300)]
    expected = engine.aggregate(templates, role=[0, 1, 0]).vectors
    for pool in (program._SCRATCH, cpu._ROW_COPIES):
        buffer = pool.acquire()
        buffer.fill(255)  # NaN
        pool.release(buffer)
    np.testing.assert_array_equal(engine.aggregate(templates, role=[0, 1, 0]).vectors, expected)


def test_the_example_in_the_docs(model_file, monkeypatch):
    blocks = (ROOT / "docs/reference/python.md").read_text().split("```python")[1:]
    example = "".join(block.split("```")[0] for block in blocks)
    monkeypatch.chdir(model_file(dim=128)[0].parent)
    np.save("test.npy", faces(np.random.default_rng(0), 43, 128))
    names = {}
    exec(example, names)
    assert -1 <= names["score"] <= 1 and names["six"].shape == (2, 6, 128) and len(names["usable"]) == 2
