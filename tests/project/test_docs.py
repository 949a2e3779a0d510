"""The manual leads somewhere: its links resolve, and the flags that it gives a script exist."""

import dataclasses
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")]
each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_commands_use_flags_that_exist(page):
    for script, rest in re.findall(r"python (\w+)\.py([^#`\n]*)", page.read_text("utf-8")):
        known = {field.name for field in dataclasses.fields(importlib.import_module(script).Settings)}
        known |= set(
            re.findall(r"^\+    (\w+): ", page.read_text("utf-8"), re.MULTILINE)
        )  # a patch adds these
        assert set(re.findall(r" --(\w+)", rest)) <= known, script + rest
