"""What the manual points at exists: files, headings, make targets and their variables."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCE = r"^ *```.*?^ *```"
FOLDERS = "bench|cli|cmake|examples|include|plugins|python|requirements|scripts|src|tests"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(FENCE, "", page.read_text(), flags=re.M | re.S)


def code(page):
    """Fenced blocks, indented lines and spans."""
    pieces = re.findall(rf"{FENCE}|^    [^\n]*|`[^`]+`", page.read_text(), re.M | re.S)
    return "\n".join(pieces)


def links(page):
    found = re.findall(r'\]\(([^)\s]+)\)|<img src="([^"]+)"', prose(page))
    return [link or image for link, image in found if "://" not in link]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def makefiles():
    text = (ROOT / "Makefile").read_text()
    included = " ".join(re.findall(r"^include (.+)", text, re.M)).split()
    return "\n".join([text, *((ROOT / name).read_text() for name in included)])


@each_page
def test_links_resolve(page):
    assert not [link for link in links(page) if not resolves(page, link)]


@each_page
def test_named_files_exist(page):
    paths = re.findall(rf"(?<![\w/.-])(?:{FOLDERS})/[\w./*-]+", code(page))
    assert not [path for path in paths if not any(ROOT.glob(path))]


@each_page
def test_make_knows_its_targets_and_variables(page):
    rules = makefiles()
    known = set(" ".join(re.findall(r"^\.PHONY:(.+)", rules, re.M)).split())
    known |= set(re.findall(r"\$\((\w+)\)", rules))
    named = set()
    for target, rest in re.findall(r"\bmake ([a-z][\w.-]*)([^`\n]*)", code(page)):
        named |= {target, *re.findall(r"\b([A-Z_]+)=", rest)}
    assert not sorted(named - known)


def test_the_readme_lists_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {ROOT / link for link in links(readme)} == {readme}
