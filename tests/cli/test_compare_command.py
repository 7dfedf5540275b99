"""`conan-engine compare`."""

import json
from contextlib import chdir

import numpy as np
import pytest
from typer.testing import CliRunner

from conan_cli.main import app
from conan_engine import InputError, baselines
from conan_engine.baselines.comparison import run as run_methods
from conan_engine.data import load_dataset
from conan_engine.evaluation import AllPairs, MixedTracks
from conan_engine.training import Settings
from helpers.learning import QUICK, generated


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    for seed, name in enumerate(["train", "test"]):
        generated(folder, name, people=20, dim=16, seed=seed)
    return folder


def compare(folder, line):
    quickly = "--train train.npy --hidden 16 --epochs 1 --batch-people 8 --device cpu --bootstrap 50"
    with chdir(folder):
        return CliRunner().invoke(app, ["compare", *line.split(), *quickly.split()], catch_exceptions=False)


@pytest.mark.slow
def test_figures_are_means_over_seeds_with_conans_paired_lead(folder):
    run = compare(folder, "test.npy --methods mean,whitened,MCN+probe,conan --seeds 2 --json")
    report, (data, test) = json.loads(run.stdout), (load_dataset(folder / f"{n}.npy") for n in ("train", "test"))
    variants, tars, mixed = baselines.choose(list(report["methods"]), test), {}, {}
    for variant, pool in run_methods(variants, data, test, Settings(**QUICK), seeds=2):
        tars.setdefault(variant.name, []).append(AllPairs(test).score(pool(test)).tar[1e-2].value)
        mixed.setdefault(variant.name, []).append(MixedTracks(test).score(pool).tar["bystander"].value)
    assert {name: len(each) for name, each in tars.items()} == {"mean": 1, "whitened": 1, "mcn+probe": 2, "conan": 2}
    for name, figures in report["methods"].items():
        assert [one["TAR@1e-2"]["value"] for one in figures["runs"]] == tars[name]
        assert figures["TAR@1e-2"]["value"] == pytest.approx(np.mean(tars[name]))
        assert (figures["TAR@1e-2"]["threshold"] is None) == (len(tars[name]) > 1)
        bystander = report["mixed_tracks"]["methods"][name]["TAR@1e-2"]["bystander"]
        assert bystander["value"] == pytest.approx(np.mean(mixed[name]))
    lead = report["lead"]["whitened"]["mixed_tracks"]["TAR@1e-2"]["bystander"]
    assert lead["value"] == pytest.approx(np.mean(mixed["conan"]) - mixed["whitened"][0]) and lead["interval"]
    lead = report["lead"]["mean"]["TAR@1e-2"]
    assert lead["value"] == pytest.approx(np.mean(tars["conan"]) - tars["mean"][0])
    assert lead["interval"][0] < lead["value"] < lead["interval"][1]
    assert "warning" not in run.stderr


@pytest.mark.slow
def test_the_ablation_adds_parts_in_the_papers_order(folder):
    report = json.loads(compare(folder, "test.npy --ablation --json").stdout)
    order = ["mean", "var", "max", "min", "mode", "median", "attention", "token"]
    assert [name.split("+") for name in report["methods"]] == [order[:count] for count in range(1, 9)]
    assert list(report["mixed_tracks"]["methods"]) == list(report["methods"])
    assert list(report["lead"]) == list(report["methods"])[:-1]


@pytest.mark.slow
def test_shared_subjects_are_warned_of_wherever_the_figures_go(folder, tmp_path):
    run = compare(folder, f"train.npy --methods nan,conan --report {tmp_path / 'page.html'}")
    for text in (run.stderr, run.stdout, (tmp_path / "page.html").read_text()):
        assert "20 subjects are in both --train and DATA" in text
    assert "<bdi>CoNAN</bdi> minus <bdi>NAN</bdi>" in text
    assert "lead at TAR@1e-2 over NAN" in run.stdout and "and with a bystander" in run.stdout


def test_a_pair_list_is_scored(folder):
    (folder / "pairs.txt").write_text("".join(f"s1-0-0 s1-{person}-1 {int(not person)}\n" for person in range(20)))
    report = json.loads(compare(folder, "test.npy --methods nan --pairs pairs.txt --json").stdout)
    assert (report["mated_pairs"], report["non_mated_pairs"], report["lead"]) == (1, 19, {})
    assert not report["mixed_tracks"]["methods"] and "pair list" in report["mixed_tracks"]["notes"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--ablation --methods nan", "not both"),
        ("--ablation --summary mean", "not both"),
        ("--val-table X.csv", "goes with --val"),
        ("--report train.csv", "one of the inputs"),
    ],
)
def test_options_that_clash_are_refused(folder, options, message):
    with pytest.raises(InputError, match=message):
        compare(folder, f"test.npy {options}")
