"""The manual and the docstrings are true: their code runs, and their links lead somewhere."""

import doctest
import importlib
import re
import runpy
from pathlib import Path

import generate
import pytest
import torch

import torch_foreach as fe

ROOT, PACKAGE = Path(__file__).parents[1], Path(fe.__file__).parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?<!<!-- not run -->\n)```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text_of(path):
    return path.read_text(encoding="utf-8")


def each_path(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


@each_path(list(generate.FILES))
def test_generated_files_are_not_stale(path):
    assert text_of(path) == generate.FILES[path](), "run python tools/generate.py"


@each_path([path for path in sorted(PACKAGE.rglob("*.py")) if ">>> " in text_of(path)])
def test_docstring_examples(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    names = vars(importlib.import_module(".".join(parts))) | {"torch": torch, "fe": fe}
    # From the source: doctest's own finder passes over classes that name a public module.
    docstrings = [text for text in text_of(path).split('"""')[1::2] if ">>> " in text]
    assert docstrings
    for text in docstrings:
        test = doctest.DocTestParser().get_doctest(text, names, path.name, str(path), 0)
        assert doctest.DocTestRunner(verbose=False).run(test).failed == 0


@each_path([path for path in PAGES if BLOCK.search(text_of(path))])
def test_code_blocks_run(path, tmp_path, monkeypatch):
    # One script with the page's own line numbers, in a file, where tracers can find its source.
    text = text_of(path)
    script = ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    (tmp_path / f"{path.stem}.py").write_text(script, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    runpy.run_path(str(tmp_path / f"{path.stem}.py"), {"torch": torch, "fe": fe}, "page")


def prose(path):
    return re.sub(r"^```.*?^```", "", text_of(path), flags=re.MULTILINE | re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


@each_path(PAGES)
def test_relative_links_resolve(path):
    without_code = re.sub(r"`[^`\n]*`", "", prose(path))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", without_code):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
