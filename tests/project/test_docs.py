"""The commands, examples and links of the README and the manual, run as they are written but for the ports."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, chdir, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
import typer

from conan_cli.main import app
from conan_engine.protocol import self_test_crops
from conan_engine.synthetic import write_dataset
from conan_export.serving import serve
from conan_faces import FaceModels, embed
from conan_faces.recogniser import ModelFile
from helpers.drawings import portrait, save_photo, write_people, write_video
from helpers.face_models import write_pack, write_recogniser
from helpers.servers import ANY_PORTS
from helpers.support import ROOT, command

pytest.importorskip("torch")

PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
}
WALKTHROUGHS = ["README.md", "docs/tutorial.md"]


def blocks(page):
    """The language and the code of each block that needs no GPU."""
    return re.findall(r"(?<!<!-- needs a GPU -->\n)^```(\w+)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def write_data(dim):
    """Writes the files that the examples assume, and returns the templates that they assume."""
    for seed, name in enumerate(("train", "val", "test")):
        write_dataset(f"{name}.npy", people=40, dim=dim, seed=seed)
    rows = np.load("test.npy")
    crops = {"track": self_test_crops(5), "enrolled": self_test_crops(2)}
    return {"clip": rows[:20], "photos": rows[20:23], "tracks": iter([rows[:20], rows[20:23]]), **crops}


def write_faces(dim, people=12):
    """Writes the face models, photos and video that the examples assume, and returns two templates of their rows."""
    models = FaceModels.load(write_pack(Path("buffalo_l"), dim), detector_size=160)
    write_people(Path("people"), range(10, 10 + people))
    for folder in map(Path, ("enrolled", "site")):
        save_photo(write_people(folder, range(3)) / "subject-1/passport.jpg", portrait(1))
    for path in map(Path, ("video.mp4", "site/video.mp4")):
        write_video(path, [portrait(1, 50)] * 6, codec="libx264", pixel_format="yuv444p")
    embed("site", "site.npy", models)
    rows = np.load("site.npy")
    return {"clip": rows[-4:], "photos": rows[2:5]}


class Reader:
    """Does what a reader of a page does, in the current folder. A server that a command starts gets free ports."""

    def __init__(self, stack, names):
        self.stack, self.names, self.urls = stack, names, {}

    def with_our_ports(self, code):
        return re.sub(r"127\.0\.0\.1:800[01]", lambda found: self.urls.get(found[0], found[0]), code)

    def python(self, code):
        with redirect_stdout(StringIO()) as printed:
            exec(self.with_our_ports(code), self.names)
        return printed.getvalue()

    def sh(self, code):
        return "".join(self.run(shlex.split(line, comments=True)) for line in self.with_our_ports(code).splitlines())

    def run(self, words):
        if words[0] in ("./dev", "pip"):  # they made the environment in which this runs
            return ""
        line = [sys.executable, "-m", "conan_cli", *words[1:]] if words[0] == "conan-engine" else words
        if words[1] != "serve":
            is_ours = words[0] == "conan-engine"
            done = command(*words[1:]) if is_ours else subprocess.run(line, capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stderr
            return done.stdout
        server = self.stack.enter_context(subprocess.Popen([*line, *ANY_PORTS], stdout=subprocess.PIPE, text=True))
        self.stack.callback(server.terminate)
        ready = server.stdout.readline()
        self.urls["127.0.0.1:8001"] = re.search(r"grpc (\S+),", ready)[1]
        return ready


def assert_same_output(printed, shown):
    """Training differs a little between processors, so fingerprints, ports and the best epoch may, and figures too."""
    texts = [re.sub(r"\d{15,}|0\.1:\d+|from epoch \d+", "N", " ".join(text.split())) for text in (printed, shown)]
    printed, shown = (re.split(r"(\d+\.\d+)", text) for text in texts)
    assert printed[::2] == shown[::2]
    for found, expected in zip(printed[1::2], shown[1::2], strict=True):
        is_percentage = expected[-2] == "."
        assert float(found) == pytest.approx(float(expected), abs=3 if is_percentage else 0.05)


@pytest.mark.server
@pytest.mark.parametrize("page", WALKTHROUGHS)
def test_a_walkthrough_works_and_shows_its_real_output(page, tmp_path):
    with chdir(tmp_path), ExitStack() as stack:
        reader, printed = Reader(stack, write_faces(32, people=110)), None
        for language, code in blocks(page):
            if language == "text":
                assert_same_output(printed, code)
            else:
                printed = getattr(reader, language)(code)
    assert reader.urls and reader.names["result"].vectors.any()


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    with chdir(folder):
        write_data(512)
        done = command("train", "train.npy", "--hidden", 16, "--epochs", 1, "-o", "model.safetensors")
    assert done.returncode == 0, done.stderr
    recogniser = ModelFile(write_recogniser(folder / "recogniser.onnx", dim=512))
    with serve(folder / "model.safetensors", backend="cpu", recogniser=recogniser) as server:
        yield folder / "model.safetensors", server


@pytest.mark.server
@pytest.mark.parametrize(
    "page", sorted(page for page in PAGES if page not in WALKTHROUGHS and "python" in dict(blocks(page)))
)
def test_the_python_examples_run(page, workspace, tmp_path):
    model, server = workspace
    (tmp_path / model.name).write_bytes(model.read_bytes())
    with chdir(tmp_path), ExitStack() as stack:
        reader = Reader(stack, write_data(512))
        if "buffalo_l" in PAGES[page]:
            write_faces(512)
        reader.urls = {"127.0.0.1:8001": server.grpc_url, "127.0.0.1:8000": server.http_url.removeprefix("http://")}
        for language, code in blocks(page):
            if language == "python":
                reader.python(code)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_command_has_the_options_that_are_shown(page):
    commands = typer.main.get_command(app).commands
    scripts = "".join(code for language, code in blocks(page) if language == "sh").replace("\\\n", "")
    for line in re.findall(r"(?:^|(?<=\.whl ))conan-engine (.*?)(?: [&|>] ?.*)?$", scripts, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], file
