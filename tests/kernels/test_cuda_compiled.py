"""Every kernel variant compiles for Ampere and Hopper, with no GPU."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

KERNELS = {
    *(f"{name}_kernel" for name in ("table", "statistics", "attention", "rescale", "gemv", "weigh", "finish")),
    *(f"{name}_kernel" for name in ("sort_pass", "sorted_statistics", "split", "merge")),
}


@pytest.mark.parametrize(("capability", "dim"), [(80, 512), (90, 512), (80, 128), (90, 1024)])
def test_no_variant_spills_and_none_compiles_after_warm_up(capability, dim):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "helpers.compile_kernels", str(capability), str(dim)]
    report = json.loads(subprocess.check_output(command, env=environment))
    kernels = report["kernels"]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert [kernel for kernel in kernels if kernel["spilled_bytes"]] == []
    assert [kernel for kernel in kernels if kernel["name"] == "statistics_kernel" and kernel["shared_bytes"]] == []
    assert report["compiled_after_warm_up"] == 0
