"""Reading the Markdown tables that we print."""

import html
import re

from markdown_it import MarkdownIt


def cells(markdown):
    """The text that a Markdown renderer shows in each cell, row by row. Any other markup fails."""
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)
    assert set(re.findall(r"</?(\w+)", page)) <= {"table", "thead", "tbody", "tr", "th", "td", "br"}
    rows = [re.findall("<t[hd]>(.*?)</t[hd]>", row, re.S) for row in page.split("<tr>")[1:]]
    return [[html.unescape(cell.replace("<br>", "\n")) for cell in row] for row in rows]
