"""MkDocs hooks that add what lies outside docs/: the README, the files that pages link to, and the API reference."""

import inspect
import re
from pathlib import Path

from mkdocs.structure.files import File

import fastk

ROOT = Path(__file__).parent.parent


def reference():
    def section(name):
        value = getattr(fastk, name)
        return (
            "Functions" if not inspect.isclass(value) else "Kernels" if issubclass(value, fastk.Kernel) else "Classes"
        )

    lines = ["# API reference"]
    for title in "Functions", "Classes", "Kernels":
        lines += [f"## {title}", *[f"::: fastk.{name}" for name in fastk.__all__ if section(name) == title]]
    return "\n\n".join(lines)


def on_files(files, config):
    readme = (ROOT / "README.md").read_text("utf-8")
    linked = {
        path for page in files.documentation_pages() for path in re.findall(r"\]\(\.\./([^)#]+)", page.content_string)
    }
    for path in linked | {"CHANGELOG.md"} | set(re.findall(r"\]\((examples/[^)]+)", readme)):
        files.append(File.generated(config, path, abs_src_path=str(ROOT / path)))
    for path, content in ("index.md", readme), ("reference.md", reference()):
        files.append(File.generated(config, path, content=content))


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\((\.\./|docs/)", "](", markdown)
