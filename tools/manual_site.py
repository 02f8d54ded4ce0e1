"""MkDocs hooks that bring in what lies outside docs/: the README, and linked source files.

The pages keep links that work in a checkout, and these hooks turn them into the site's.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS, README = ROOT / "docs", ROOT / "README.md"
# Code comes first, so that what looks like a link within it is passed over.
CODE_OR_LINK = re.compile(r"(?ms)^```.*?^```|`[^`\n]*`|(?<=\]\()(?!\w+:)(?P<path>[^)#\s]+)")
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def address(path: Path) -> str:
    """Every page is at the top of the site, so one address serves from all of them."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return "index.md" if path == README else f"{'-'.join(path.relative_to(ROOT).parts)}.md"


def target(link: re.Match[str], folder: Path) -> Path | None:
    """None for code, and for a broken link, which MkDocs then reports as it was written."""
    path = Path(os.path.normpath(folder / (link["path"] or "")))
    return path if link["path"] and path.exists() and path.is_relative_to(ROOT) else None


def page_for(path: Path) -> str:
    """Its links are from the root of the checkout, as the README's are."""
    if path == README:
        return path.read_text(encoding="utf-8")
    name = path.relative_to(ROOT).as_posix()
    if path.is_dir():
        files = sorted(x.name for x in path.iterdir() if x.is_file() and x.name[0] != ".")
        body = "\n".join(f"- [`{x}`]({name}/{x})" for x in files)
    else:
        body = f"````{path.suffix[1:]}\n{path.read_text(encoding='utf-8')}````"
    return f"{UNSEARCHED}# `{name}`\n\n{body}\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def add(path: Path) -> None:
        if path.is_relative_to(DOCS) or files.get_file_from_path(address(path)):
            return
        text = page_for(path)
        listed = InclusionLevel.INCLUDED if path == README else InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, address(path), content=text, inclusion=listed))
        follow(text, ROOT)

    def follow(text: str, folder: Path) -> None:
        for link in CODE_OR_LINK.finditer(text):
            if path := target(link, folder):
                add(path)

    for page in files.documentation_pages():
        follow(page.content_string, DOCS)
    add(README)
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def relinked(link: re.Match[str]) -> str:
        path = target(link, ROOT if page.file.generated_by else DOCS)
        return address(path) if path else link[0]

    return CODE_OR_LINK.sub(relinked, markdown)
