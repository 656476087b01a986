"""Gathers the site's sources in build/pages: docs/, the README, the files that they link to, and the API reference."""

import inspect
import re
import shutil
from pathlib import Path

import griffe

import fastk

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "build" / "pages"


class FencedExamples(griffe.Extension):
    """Marks the examples in docstrings as code, since Markdown would read their prompts as quotations."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"^>>> .*(\n.+)*", r"\n```pycon\n\g<0>\n```", obj.docstring.value, flags=re.M)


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


def main():
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES)
    shutil.copy(ROOT / "README.md", PAGES / "index.md")
    shutil.copy(ROOT / "CHANGELOG.md", PAGES)
    for page in list(PAGES.glob("*.md")):
        text = page.read_text("utf-8")
        for path in re.findall(r"\]\((?:\.\./)?((?:examples|tests)/[^)#]+)", text):
            (PAGES / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / path, PAGES / path)
        # On the site, the manual's pages lie beside the README.
        page.write_text(re.sub(r"\]\((\.\./|docs/)", "](", text), "utf-8")
    (PAGES / "reference.md").write_text(reference(), "utf-8")


if __name__ == "__main__":
    main()
