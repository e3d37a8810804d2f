"""Runs the code in the README and the manual. docs/testing.md gives the convention."""

import importlib.util
import os
import re
import shutil
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import ROOT
from test_install import call

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"(?P<notes>(?:^ *<!-- test:(?:(?!-->).)*-->\n+)*)"
    r"^(?P<fence> *`{3,})(?P<language>\w*)\n(?P<code>.*?)^(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)
NOTE = re.compile(r"<!-- test: *(\w+),?\s*(.*?)\s*-->", re.DOTALL)
LANGUAGES = ("sh", "python", "c")
INERT = ("", "text", "json", "cmake", "js")  # test_web_example.py runs the last

C_HEADERS = ["stdio.h", "stdlib.h", "string.h", *sorted(os.listdir(ROOT / "include"))]
C_MAIN = """
int main(void) {{
    gx_error error = {{0}};
    gx_model *model = NULL;
    gx_executor *executor = NULL;
    if (!gx_model_load("model.onnx", NULL, &model, &error) &&
        !gx_executor_open(model, &(gx_options){{sizeof(gx_options), "cpu"}}, &executor, &error)) {{
        {code}
    }}
    fputs(error.message, stderr);
    return error.status;
}}
"""


@dataclass
class Block:
    page: Path
    line: int
    language: str
    code: str
    notes: dict

    @property
    def needs(self):
        return " ".join(sorted(self.notes.get("needs", "").replace(",", " ").split()))

    @property
    def source(self):
        setup = self.notes.get("setup", "") + "\n"
        if self.language == "python":
            return setup + "\n" * (self.line - 1 - setup.count("\n")) + self.code
        if self.language == "sh":
            return setup + self.code
        body = f'{setup}#line {self.line} "{self.page.name}"\n{self.code}'
        if "main(" not in self.code:
            body = C_MAIN.format(code=body)
        return "".join(f"#include <{header}>\n" for header in C_HEADERS) + body


def blocks_of(page):
    text = page.read_text()
    return [
        Block(
            page,
            text.count("\n", 0, found.start("code")) + 1,
            found["language"],
            textwrap.dedent(found["code"]),
            dict(NOTE.findall(found["notes"])),
        )
        for found in BLOCK.finditer(text)
        if found["language"] not in INERT
    ]


def runnable(page):
    return [block for block in blocks_of(page) if "skip" not in block.notes]


def c_command(block, folder, *arguments):
    path = folder / f"block_{block.line}.c"
    path.write_text(block.source)
    strict = ["-Wall", "-Werror", "-Wno-unused"]
    return ["cc", *strict, f"-I{ROOT / 'include'}", str(path), *arguments]


def statements(block, folder):
    """Python that runs a block. A page is one program, so that its Python blocks share names."""
    if block.language == "python":
        return [f"exec(compile({block.source!r}, {str(block.page)!r}, 'exec'), page)"]
    commands = [["bash", "-euo", "pipefail", "-c", block.source]]
    if block.language == "c":
        library = ["-Lbuild", "-lgraphexec", f"-Wl,-rpath,{folder / 'build'}", "-lm"]
        commands = [c_command(block, folder, *library, "-o", "block"), ["./block"]]
    return [f"subprocess.run({command!r}, check=True)" for command in commands]


@pytest.fixture(scope="session")
def tiny_bert(network):
    """As one file, whatever the exporter wrote."""
    model = onnx.load(network("bert-tiny-random-torchscript") / "model.onnx")
    return model.SerializeToString()


@pytest.fixture
def checkout(gx, tiny_bert, tmp_path):
    """A folder that looks like a built checkout, but takes what is written itself."""
    for entry in ROOT.iterdir():
        if not entry.name.startswith((".", "build", "models")):
            (tmp_path / entry.name).symlink_to(entry)
    shutil.copytree(ROOT / "models", tmp_path / "models", ignore=shutil.ignore_patterns("cache"))
    (tmp_path / "build").mkdir()
    for entry in gx.path.parent.iterdir():
        (tmp_path / "build" / entry.name).symlink_to(entry)
    (tmp_path / "model.onnx").write_bytes(tiny_bert)
    np.save(tmp_path / "ids.npy", np.array([[1, 5, 9, 2]]))
    return tmp_path


@pytest.fixture
def meet(request, require, lacking):
    def check(need):
        if need in ("nvrtc", "provider"):
            request.getfixturevalue(need)
        elif need in ("cuda", "webgpu"):
            require(need)
        elif need != "long" and not importlib.util.find_spec(need):
            lacking(need, "it is not installed")

    return check


def runs():
    for page in PAGES:
        for needs in sorted({block.needs for block in runnable(page)}):
            marks = [pytest.mark.long] if {"long", "torch"} & set(needs.split()) else []
            yield pytest.param(page, needs, marks=marks, id="-".join([page.stem, *needs.split()]))


@pytest.mark.parametrize(("page", "needs"), list(runs()))
def test_the_code_runs(graphexec, gx, checkout, meet, page, needs):
    for need in needs.split():
        meet(need)
    program = ["import subprocess", "page = {'__name__': '__main__'}"]
    for block in runnable(page):
        if set(block.needs.split()) <= set(needs.split()):
            program += statements(block, checkout)
    path = [str(gx.path.parent), os.path.dirname(sys.executable), os.environ["PATH"]]
    variables = os.environ | {"PATH": os.pathsep.join(path)}
    call(sys.executable, "-c", "\n".join(program), cwd=checkout, env=variables)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.stem
)
def test_all_code_is_well_formed_even_if_it_cannot_run_here(gx, page, tmp_path):
    known = set(re.findall(r"[\w-]+", gx.run("--help").stdout))
    for block in blocks_of(page):
        where = f"{page.name}:{block.line}"
        assert block.language in LANGUAGES, where
        assert set(block.notes) <= {"needs", "skip", "setup"}, where
        assert block.notes.get("skip") != "", f"{where} does not say why it is skipped"
        if block.language == "python":
            compile(block.source, str(page), "exec")
        elif block.language == "c":
            call(*c_command(block, tmp_path, "-fsyntax-only"))
        else:
            call("bash", "-n", "-c", block.source)
            for command in re.findall(
                r"^(?:\S+=\S+ )*(?:build/)?gx ([^#\n|]*)", block.code, re.MULTILINE
            ):
                assert set(re.findall(r"(?<= )--?[a-z][\w-]*", command)) <= known, where


def test_the_worked_example_shows_what_gx_prints(gx, nvrtc, tmp_path):
    """But for the configurations and the bytes, which follow the tuning."""
    page = ROOT / "docs" / "architecture.md"
    writing, planning = blocks_of(page)
    call(sys.executable, "-c", writing.code, cwd=tmp_path)
    _, command, model, *options = planning.code.split()
    printed = gx.run(command, tmp_path / model, *options).stdout
    tuned = re.compile(r"  \[.*\]$|^memory: .*", re.MULTILINE)
    assert tuned.sub("", printed) in tuned.sub("", page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)]*))?\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{target}#{anchor}"
