"""The oracle in place of the `cpu` backend. Without Numba, a model loads in a fraction of the time.

It is for tests of what happens around a model, which load it many times and send it a few valid templates.
"""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

from conan_engine.checkpoint import Checkpoint
from conan_engine.result import Outputs
from helpers import oracle

PATCH = f"import runpy; runpy.run_path({str(Path(__file__))!r}, run_name='__main__')\n"
"""The line that makes a `model.py` use this backend."""


def use_in_exports(monkeypatch, folder):
    """Makes every repository that this process writes use this backend. `folder` must not exist."""
    from conan_export.repository import config

    with (shutil.copytree(config.SOURCE, folder) / "1/model.py").open("a") as code:
        code.write(PATCH)
    monkeypatch.setattr(config, "SOURCE", folder)


def load(path, precision, check_row_norm):
    checkpoint = Checkpoint.load(path)
    config = json.loads(checkpoint.config.to_json())

    def run(templates):
        outputs = Outputs.empty(templates)
        for i, role in enumerate(templates.roles):
            vector, weights = oracle.aggregate(checkpoint.tensors, config, templates[i], oracle.ROLES[role])
            outputs.vectors[i], outputs.weights[templates.offsets[i] : templates.offsets[i + 1]] = vector, weights
        return outputs

    facts = {"config": checkpoint.config, "fingerprint": checkpoint.fingerprint}
    return SimpleNamespace(**facts, precision=precision, max_rows=1 << 20, run=run)


if __name__ == "__main__":
    sys.modules["conan_engine.backends.cpu"] = SimpleNamespace(load=load)
