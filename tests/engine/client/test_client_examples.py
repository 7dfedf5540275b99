"""The examples of the client's guide give the oracle's answers."""

import json
import re
import subprocess

import numpy as np
import pytest

from helpers import oracle
from helpers.support import ROOT, assert_matches_oracle, faces

PAGE = (ROOT / "docs/guides/client.md").read_text(encoding="utf-8")


def examples(fleet, language):
    ports = {"127.0.0.1:8001": fleet.url("grpc"), "http://127.0.0.1:8000": fleet.url("http")}
    page = re.sub("|".join(map(re.escape, ports)), lambda found: ports[found[0]], PAGE)
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def test_the_python_examples(fleet, capsys):
    rng, checkpoint = np.random.default_rng(0), fleet.checkpoints["conan"]
    clip, photos = faces(rng, 20, 512), faces(rng, 3, 512)
    names = {"clip": clip, "photos": photos, "tracks": iter([clip, clip * np.nan, photos])}
    for code in examples(fleet, "python"):
        exec(code, names)
    assert_matches_oracle(names["result"], checkpoint, [clip, photos], ["probe", "gallery"])
    found = [names["probe"].vectors[0], names["gallery"].vectors[0], names["vector"]]
    np.testing.assert_allclose(found, names["result"].vectors[[0, 1, 1]], atol=1e-5)
    first, refusal, last = capsys.readouterr().out.splitlines()
    assert (first, last) == (f"0 (512,) (20,) {checkpoint.fingerprint}", f"2 (512,) (3,) {checkpoint.fingerprint}")
    assert refusal.startswith("template 1 holds NaN")


@pytest.mark.parametrize(("model", "norm"), [("conan", 1), ("trained", 22)])
def test_the_curl_call(fleet, monkeypatch, model, norm):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (script,) = [code.replace("/conan/", f"/{model}/") for code in examples(fleet, "sh") if "curl" in code]
    done = subprocess.run(["sh", "-ec", script + 'echo; echo "[$rows]"'], capture_output=True, text=True, check=True)
    answer, rows = map(json.loads, done.stdout.splitlines())
    outputs = {one["name"]: one["data"] for one in answer["outputs"]}
    checkpoint, rows = fleet.checkpoints[model], np.float32(rows).reshape(2, 512)
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), norm, rtol=0.01)
    vector, weights = oracle.aggregate(checkpoint.tensors, json.loads(checkpoint.config.to_json()), rows, "gallery")
    np.testing.assert_allclose([*outputs["vectors"], *outputs["weights"]], [*vector, *weights], atol=1e-5)
    assert (outputs["status"], outputs["fingerprint"]) == ([0], [checkpoint.fingerprint])
