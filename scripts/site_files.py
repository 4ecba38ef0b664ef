"""MkDocs hooks for what lies outside docs/: the README is the home page, and lessons download."""

import re
from pathlib import Path

from mkdocs.structure.files import File

REPO = Path(__file__).resolve().parents[1]


def on_files(files, config):
    readme = (REPO / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    for path in sorted(REPO.glob("notebooks/*.ipynb")):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    markdown = markdown.replace("](../notebooks/", "](notebooks/")
    # The source is not on the site, so a link to it becomes its text.
    return re.sub(r"\[([^]]+)\]\(\.\./(?:benchmarks|trainwidget|tests)[^)]*\)", r"\1", markdown)
