"""The runbook as one page, made from its section of the manual."""

from functools import cache
from importlib.resources import files
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

from exporters.web.pages.render import render


def _section() -> str:
    """A wheel holds the manual's page inside this package, and a checkout holds it in docs/."""
    shipped = Path(__file__).parents[1] / "alerts.md"
    manual = shipped if shipped.exists() else Path(__file__).parents[3] / "docs" / "alerts.md"
    return manual.read_text(encoding="utf-8").partition("\n## Runbook\n")[2].partition("\n## ")[0]


@cache
def runbook_page(*, standalone: bool) -> str:
    """A `standalone` page holds its own style, which the daemon's security policy would block."""
    markdown = MarkdownIt("commonmark").enable("table")
    tokens = markdown.parse(_section())
    alerts = []
    for token, following in pairwise(tokens):
        for child in token.children or ():
            # The rest of the manual is not served, so a link to it is left as plain words.
            if child.type == "link_open" and ".md" in str(child.attrGet("href")):
                child.attrs.clear()
        if token.type.startswith("heading"):
            token.tag = "h2"
        if token.type == "heading_open":
            token.attrSet("id", following.content.lower())
            alerts.append(following.content)
    style = files("exporters.web") / "static" / "runbook.css"
    return render(
        "runbook.html",
        alerts=alerts,
        sections=markdown.renderer.render(tokens, markdown.options, {}),
        style=style.read_text(encoding="utf-8") if standalone else None,
    )
