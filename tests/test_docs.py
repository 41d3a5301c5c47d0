"""The docs' code runs, their links lead somewhere, and the reference matches the code."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from onnxpass import Pipeline
from tests.support import LLAMA, ROOT, needs

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "name", ["editing", "functions", "looking", "pipelines", "precision", "writing-passes"]
)
def test_following_a_page(name, command):
    shutil.copy(LLAMA, "model.onnx")
    blocks = BLOCK.findall(text_of(ROOT / "docs" / "guides" / f"{name}.md"))
    assert blocks
    for language, code in blocks:
        if language == "text":
            assert Pipeline(code).passes
        elif language == "python" and (named := re.match(r"# (\w+\.py)\n", code)):
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "sh":
            for program, *arguments in (
                shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()
            ):
                if program == "onnxpass":
                    outcome = command(*arguments)
                    assert outcome.status == 0, outcome.err
                else:
                    subprocess.run([sys.executable, "-m", program, *arguments], check=True)


def as_pattern(shown):
    """A regular expression for output as a page shows it: `...` is any text, and spacing is free."""
    return ".*".join(r"\s+".join(map(re.escape, piece.split())) for piece in shown.split("..."))


@needs("onnxruntime", "1.28")
def test_the_tutorial_prints_what_it_shows(command):
    shutil.copy(LLAMA, "model.onnx")
    blocks = BLOCK.findall(text_of(ROOT / "docs" / "start" / "tutorial.md"))
    assert {language for language, _ in blocks} == {"console", "python"}
    for language, code in blocks:
        if language == "python":
            exec(code, {})
            continue
        typed, _, shown = code.partition("\n")
        outcome = command(*shlex.split(typed.removeprefix("$ onnxpass ")))
        assert outcome.status == ("different:" in shown), outcome.err
        assert re.search(as_pattern(shown), outcome.out, re.DOTALL), f"{typed}\n{outcome.out}"


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    if "import onnxruntime_extensions" in text_of(example) and not find_spec("onnxruntime_extensions"):
        pytest.skip("onnxruntime-extensions is not installed")
    finished = subprocess.run(
        [sys.executable, example], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", text_of(page))):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(path), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w\- ]", "", h).lower().replace(" ", "-") for h in headings}, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_source_files_that_a_page_names_exist(page):
    files = [
        path.as_posix()
        for folder in ("onnxpass", "tests", "examples", "benchmarks", "tools")
        for path in (ROOT / folder).rglob("*.py")
    ]
    named = re.findall(r"`(\w+/[\w/]*\.py)`", BLOCK.sub("", text_of(page)))
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_readme_calls_the_tests_as_ci_does():
    (line,) = (line for line in text_of(ROOT / "README.md").splitlines() if ".venv/bin/pytest" in line)
    assert line in text_of(ROOT / ".ci" / "run")


def test_the_reference_pins_the_public_surface():
    """If this fails, run tools/make_reference.py. What was released must stay."""
    generator = runpy.run_path(str(ROOT / "tools" / "make_reference.py"))
    assert generator["reference"]() == text_of(generator["PAGE"])
