"""The manual builds as a site: strictly, searchable, and with nothing from another host."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("material")

ROOT = Path(__file__).parents[1]


def build(root, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", site]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    built = build(ROOT, folder)
    assert built.returncode == 0, built.stderr
    return folder


def pages(site):
    return {path.name: path.read_text(encoding="utf-8") for path in site.glob("*.html")}


def test_search_covers_the_manual_and_the_readme_but_no_source(site):
    entries = json.loads((site / "search" / "search_index.json").read_bytes())["docs"]
    found = {entry["location"].partition("#")[0] for entry in entries}
    assert found == {"index.html", *(f"{path.stem}.html" for path in ROOT.glob("docs/*.md"))}
    assert any("master_bits" in entry["text"] for entry in entries)


def test_all_that_a_page_loads_or_links_to_is_in_the_site(site):
    for name, html in pages(site).items():
        for tag, address in re.findall(r'<(\w+)[^<>]* (?:href|src)="([^"#]+)', html):
            if not (tag == "a" and "://" in address):
                assert (site / address.removeprefix("/")).exists(), (name, address)
    for sheet in site.rglob("*.css"):
        assert not re.search(r"""url\(["']?(https?:)?//""", sheet.read_text(encoding="utf-8"))


def test_a_link_to_an_example_shows_its_source(site):
    html = pages(site)
    assert 'href="examples-sb3.py.html"' in html["recipes.html"]
    assert "polyak_update" in html["examples-sb3.py.html"]


def test_no_table_or_list_is_left_as_plain_text(site):
    """GitHub's Markdown needs no blank line before them, and this one does."""
    for name, html in pages(site).items():
        for paragraph in re.findall(r"<p>(.*?)</p>", html, re.DOTALL):
            assert not re.search(r"^(\|-|- |```)", paragraph, re.MULTILINE), (name, paragraph)


def test_broken_links_and_an_unlisted_page_stop_the_build(tmp_path):
    for folder in ("docs", "tools"):
        (tmp_path / folder).mkdir()
    shutil.copy(ROOT / "tools" / "manual_site.py", tmp_path / "tools")
    settings = (ROOT / "mkdocs.yml").read_text(encoding="utf-8")
    settings = re.sub(r"(?m)^(watch|nav):.*\n( .*\n)*", "", settings) + "nav: [index.md]\n"
    (tmp_path / "mkdocs.yml").write_text(settings, encoding="utf-8")
    (tmp_path / "README.md").write_text("[a](docs/unlisted.md#nowhere)")
    (tmp_path / "docs" / "unlisted.md").write_text("[b](../gone.py)")
    built = build(tmp_path, tmp_path / "site")
    assert built.returncode != 0
    assert "3 warnings" in built.stdout + built.stderr
