"""The plugin against TensorRT's contract, with no GPU.

NVIDIA's own Python source of `tensorrt.plugin` runs here, from the bindings wheel. The native classes under it need the
full library, so TensorRT-RTX lends those that it has, and the few below stand in for the rest.
"""

import enum
import os
import pickle
import re
import runpy
import subprocess
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from conan_engine.folding import fold
from helpers import oracle
from helpers.support import ROOT, assert_matches_oracle, faces, random_checkpoint

onnx = pytest.importorskip("onnx")
rtx = pytest.importorskip("tensorrt_rtx")
triton = pytest.importorskip("triton")
aot = import_module("conan_kernels.cuda.aot")
build_model = import_module("conan_export.onnx.graph").build_model
pytestmark = pytest.mark.skipif(not find_spec("tensorrt_bindings"), reason="needs TensorRT's bindings wheel")

DIM, MAX_ROWS = 80, 100


class Size:
    """A dimension expression: a number, or the name of a dynamic size."""

    def __init__(self, value):
        self.value = value


class Scalars(dict):
    """Takes the kernel's scalar arguments."""


@cache
def compile_statistics(*arguments):
    """Compiles in another process, as one that interprets kernels can't compile them."""
    script = "import pickle, sys; from conan_kernels.cuda.aot import compile_statistics\n"
    script += f"pickle.dump(compile_statistics{arguments}, sys.stdout.buffer)"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return pickle.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))


@pytest.fixture(scope="module")
def host():
    """`tensorrt`, with its real `plugin` package, and the plugin creators that have been registered."""
    creators, trt = {}, ModuleType("tensorrt")
    vars(trt).update({name: value for name, value in vars(rtx).items() if not name.startswith("_")})
    trt.__path__ = find_spec("tensorrt_bindings").submodule_search_locations
    for name in ("Core", "Build", "Runtime", "AOTBuild"):
        setattr(trt, f"IPluginV3Quick{name}", type(name, (), {}))
    for name in ("IPluginV3", "IPluginCreatorV3Quick", "ISymExpr"):
        setattr(trt, name, type(name, (), {}))
    trt.IDimensionExpr, trt.DimsExprs = Size, lambda rank: [None] * rank
    trt.QuickPluginCreationRequest = enum.Enum("Request", "STRICT_AOT STRICT_JIT PREFER_AOT PREFER_JIT")
    trt.get_plugin_registry = lambda: SimpleNamespace(
        register_creator=lambda creator, namespace: creators.setdefault((namespace, creator.name), creator),
        get_creator=lambda name, version, namespace: creators.get((namespace, name)),
    )

    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] == "tensorrt"]

    before = {name: sys.modules.pop(name) for name in loaded()}
    sys.modules["tensorrt"] = trt
    # By its path, as importing its package would load the real TensorRT.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(aot, "compile_statistics", compile_statistics)
        plugin = SimpleNamespace(**runpy.run_path(str(ROOT / "export/conan_export/tensorrt/plugin.py")))
    yield SimpleNamespace(trt=trt, creators=creators, plugin=plugin)
    for name in loaded():
        del sys.modules[name]
    sys.modules.update(before)


def plugin_model(host, checkpoint, capability=90):
    statistics = host.plugin.plugin_statistics(DIM, MAX_ROWS, capability)
    model = build_model(fold(checkpoint), statistics=statistics, for_tensorrt=True)
    (node,) = [node for node in model.graph.node if node.domain]
    return model, node


def build_as_tensorrt_does(host, node):
    """The calls that the ONNX parser and the builder make on a plugin, in their order."""
    trt, attributes = host.trt, {field.name: onnx.helper.get_attribute_value(field) for field in node.attribute}
    assert attributes == {"aot": 1, "plugin_namespace": b"conan"}
    creator = host.creators["conan", node.op_type]
    assert creator.plugin_version == "1" and not len(creator.field_names)
    request = trt.QuickPluginCreationRequest.STRICT_AOT
    plugin = creator.create_plugin(node.op_type, "conan", [], trt.TensorRTPhase.BUILD, request).clone()

    types = plugin.get_output_data_types([trt.float32, trt.int32], [3, 2])
    sizes, builder = [[Size("B"), Size("N"), Size(DIM)], [Size("B"), Size(1)]], SimpleNamespace(constant=Size)
    shapes = plugin.get_output_shapes(sizes, [], builder)
    tensors = [trt.DynamicPluginTensorDesc() for _ in range(3)]
    for tensor, supported in zip(tensors, plugin.get_supported_format_combinations(tensors, 2), strict=True):
        tensor.desc = supported
    plugin.configure_plugin(tensors[:2], tensors[2:])
    assert plugin.get_valid_tactics() == []
    plugin.set_tactic(0)
    launch, scalars = SimpleNamespace(), Scalars()
    plugin.get_launch_params(sizes, tensors, 2, launch, scalars, builder)
    name, ptx = plugin.get_kernel([tensor.desc for tensor in tensors[:2]], [tensors[2].desc])
    return SimpleNamespace(
        outputs=[(kind, [size.value for size in shape]) for kind, shape in zip(types, shapes, strict=True)],
        formats=[(tensor.desc.type, tensor.desc.format) for tensor in tensors],
        launch={key: size.expr.value for key, size in vars(launch).items()},
        scalars=[(scalars[i].dtype, scalars[i].expr.value) for i in range(scalars.nbSymExprs)],
        name=name,
        ptx=ptx.decode(),
    )


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 80, 90])
def test_the_launch_and_the_ptx_agree_with_what_tensorrt_passes(host, tmp_path, capability):
    _, node = plugin_model(host, random_checkpoint(dim=DIM), capability)
    trt, built = host.trt, build_as_tensorrt_does(host, node)
    kernel = compile_statistics(DIM, capability)
    assert list(node.input) == ["embeddings", "lengths"] and len(node.output) == 1
    assert built.outputs == [(trt.float32, ["B", 6, DIM])]
    assert built.formats == [(kind, trt.TensorFormat.LINEAR) for kind in (trt.float32, trt.int32, trt.float32)]
    assert built.scalars == [(trt.PluginArgDataType.INT32, "N")]
    threads = int(re.search(r"\.(?:req|max)ntid (\d+)", built.ptx)[1])
    assert built.launch == {
        "grid_x": "B",
        "grid_y": kernel.programs,
        "grid_z": 1,
        "block_x": threads,
        "block_y": 1,
        "block_z": 1,
        "shared_mem": kernel.shared_bytes,
    }
    assert kernel.shared_bytes <= 48 * 1024  # more would need an opt-in that TensorRT doesn't document

    # Two input pointers, the scalar, the output pointer, and no scratch pointers.
    (parameters,) = re.findall(rf"\.entry {built.name}\((.*?)\)", built.ptx, re.DOTALL)
    assert re.findall(r"\.param \.[usb](\d+)", parameters) == ["64", "64", "32", "64"]
    (source := tmp_path / "kernel.ptx").write_text(built.ptx)
    target = re.search(r"\.target (sm_\w+)", built.ptx)[1]
    assert target.rstrip("a") == f"sm_{capability}"
    assert f".version {aot.OLDEST_PTX[capability] / 10}\n" in built.ptx
    assert assembles(source, target, capability)


def assembles(source, target, capability):
    ptxas = import_module("triton.backends.nvidia.compiler").get_ptxas(capability).path
    command = [ptxas, f"-arch={target}", source, "-o", source.with_suffix(".cubin")]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


@pytest.mark.parametrize("capability", aot.OLDEST_PTX)
def test_no_older_ptx_version_has_the_target(tmp_path, capability):
    target, oldest = f"sm_{capability}{'a' * (capability >= 90)}", aot.OLDEST_PTX[capability]
    for version in (oldest, {70: 65, 80: 78, 90: 88}.get(oldest, oldest - 1)):
        text = f".version {version / 10}\n.target {target}\n.address_size 64\n.visible .entry empty() {{ ret; }}\n"
        (source := tmp_path / "empty.ptx").write_text(text)
        assert assembles(source, target, capability) == (version == oldest)


@pytest.mark.parametrize("summary", [oracle.PARTS, ("token", "min", "median")])
@pytest.mark.slow
def test_the_graph_around_the_plugin_matches_the_oracle(host, summary):
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    checkpoint = random_checkpoint(dim=DIM, hidden=[32], summary=summary)
    model, node = plugin_model(host, checkpoint)
    onnx.checker.check_model(model)
    assert not {"TopK", "ScatterElements"} & {node.op_type for node in model.graph.node}

    def statistics(self, embeddings, lengths, **attributes):
        found = [oracle.statistics(rows[:length]) for rows, (length,) in zip(embeddings, lengths, strict=True)]
        return (np.array([list(one.values()) for one in found], np.float32),)

    stand_in = type(node.op_type, (OpRun,), {"op_domain": node.domain, "_run": statistics})
    rows = np.stack([faces(np.random.default_rng(seed), 9, DIM) for seed in range(3)])
    rows[1, 4:] = rows[2, 0, 0] = np.nan
    inputs = {"embeddings": rows, "lengths": np.int32([[9], [4], [9]]), "role": np.int32([[0], [1], [0]])}
    with np.errstate(all="ignore"):
        vectors, weights, status, fingerprint = ReferenceEvaluator(model, new_ops=[stand_in]).run(None, inputs)
    assert status.ravel().tolist() == [0, 0, 6] and not vectors[2].any() and not weights[2].any()
    result = SimpleNamespace(vectors=vectors[:2], weights=[weights[0], weights[1, :4]], fingerprint=fingerprint[0, 0])
    assert_matches_oracle(result, checkpoint, [rows[0], rows[1, :4]], ["probe", "gallery"])
