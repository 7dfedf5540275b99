"""The direction of imports, the public names, and the rule that only commands name flags."""

import ast
import re
import subprocess
import sys

import pytest
import typer

import conan_engine
from conan_cli.main import app
from conan_cli.output.errors import as_flag
from conan_engine.errors import Setting
from helpers.support import ROOT

FOLDERS = ["kernels/conan_kernels", "export/conan_export", "bench/conan_bench"]
FOLDERS += ["src/conan_engine", "src/conan_faces", "src/conan_cli"]
MODULES = {
    ".".join(path.relative_to((ROOT / folder).parent).with_suffix("").parts): ast.parse(path.read_bytes())
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
}
FORBIDDEN = {
    "conan_kernels": ["conan_engine", "conan_faces", "conan_export", "conan_bench", "conan_cli"],
    "conan_engine": ["conan_faces", "conan_export", "conan_bench", "conan_cli"],
    "conan_faces": ["conan_export", "conan_bench", "conan_cli"],
    "conan_export": ["conan_bench", "conan_cli"],
    "conan_bench": ["conan_export", "conan_cli"],
    "conan_engine.protocol": ["conan_engine.client", "conan_engine.serving", "conan_engine.backends"],
    "conan_engine.client": ["conan_engine.serving", "conan_engine.backends", "conan_engine.engine"],
    "conan_engine.serving": ["conan_engine.client"],
    "conan_engine.backends": ["conan_engine.client", "conan_engine.serving", "conan_engine.data"],
    "conan_export.onnx": ["conan_export.tensorrt", "conan_export.repository", "conan_export.serving"],
    "conan_export.tensorrt": ["conan_export.repository", "conan_export.serving"],
    "conan_export.repository": ["conan_export.serving"],
    "conan_cli.options": ["conan_cli.commands"],
    "conan_cli.output": ["conan_cli.commands"],
}
FLAGS = {
    flag
    for command in typer.main.get_command(app).commands.values()
    for option in command.params
    for flag in option.opts + option.secondary_opts
    if flag.startswith("--")
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_in(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_run_one_way(package):
    found = [(module, name) for module, tree in MODULES.items() if is_in(module, [package]) for name in imports(tree)]
    assert found and not [pair for pair in found if is_in(pair[1], FORBIDDEN[package])]


def test_the_tests_import_no_script_from_bench():
    scripts = [path.stem for path in (ROOT / "bench").iterdir() if path.name != "conan_bench"]
    for path in (ROOT / "tests").rglob("*.py"):
        assert not [name for name in imports(ast.parse(path.read_bytes())) if is_in(name, scripts)], path


def test_the_public_names():
    errors = "Access Checkpoint Conan Deadline Input Overloaded Server Template Unavailable UnknownModel Unreachable"
    others = ["AsyncClient", "Cause", "Client", "Engine", "Result", "statistics"]
    assert sorted(conan_engine.__all__) == sorted([*(f"{name}Error" for name in errors.split()), *others])
    assert all(getattr(conan_engine, name).__name__ == name for name in conan_engine.__all__)


@pytest.mark.parametrize("module", [name for name in MODULES if name.endswith(".__init__")])
def test_a_package_says_what_it_does_and_has_what_it_exports(module):
    """Read and not imported, as some packages need a GPU's libraries."""
    tree = MODULES[module]
    assigned = {ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}
    defined = {name.rpartition(".")[2] for name in imports(tree)} | {getattr(node, "name", "") for node in tree.body}
    assert ast.get_docstring(tree)
    assert set(ast.literal_eval(assigned.get("__all__", "[]"))) <= defined | assigned.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "from conan_engine.checkpoint import Checkpoint",
        "from conan_engine.data import Reading, aggregate_dataset, load_dataset",
        "from conan_engine.evaluation import AllPairs, mean_pooling",
        "from conan_engine.model import CoNAN, statistics",
        "from conan_engine.synthetic import write_dataset",
        "from conan_engine.training import train",
        "from conan_export.onnx import export_onnx",
        "from conan_export.profile import Profile",
        "from conan_export.serving import Endpoints, Layout, Security, Timeouts, serve",
    ],
)
def test_the_import_paths_of_the_first_release(line):
    exec(line, names := {})
    assert all(callable(names[name]) for name in line.partition(" import ")[2].split(", "))


@pytest.mark.slow
def test_help_and_the_clients_commands_import_nothing_heavy():
    script = "import sys, conan_cli.main; assert 'numpy' not in sys.modules\n"
    script += "import conan_engine.client.health; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numba", "safetensors", "pandas", "onnx", "cryptography", "conan_export"} & set(loaded)


def test_only_commands_name_flags():
    for module, tree in MODULES.items():
        if not is_in(module, ["conan_cli", "conan_export.serving"]):  # the latter writes Triton's and pip's own
            texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
            assert not FLAGS.intersection(re.findall(r"--[a-z-]+", str(texts))), module


def test_every_setting_of_an_error_is_a_flag():
    calls = [node for tree in MODULES.values() for node in ast.walk(tree) if isinstance(node, ast.Call)]
    settings = [call.args for call in calls if getattr(call.func, "id", "") == "Setting"]
    named = [
        Setting(*(getattr(one, "value", None) for one in given))
        for given in settings
        if isinstance(given[0], ast.Constant)
    ]
    assert len(named) > 20 and {as_flag(setting).split()[0] for setting in named} <= FLAGS


@pytest.mark.parametrize(
    ("setting", "flag"),
    [
        (Setting("Reading.key"), "--key"),
        (Setting("Endpoints.grpc"), "--grpc-port"),
        (Setting("check_row_norm", False), "--no-check-row-norm"),
        (Setting("keep_misses", True), "--keep-misses"),
        (Setting("negative_slope", 0), "--negative-slope 0"),
        (Setting("Reading.columns", {"subject_id": "folder"}), "--column subject_id=folder"),
    ],
)
def test_a_setting_is_spelt_as_its_flag(setting, flag):
    assert as_flag(setting) == flag
