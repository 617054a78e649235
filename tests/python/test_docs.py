"""The manual is short and current, and what it points at exists. tests/docs runs its examples."""

import re

import pytest
import reference
from manual import AS_LEADER, BY_CI, GENERATED, LANGUAGES, ROOT, WRITTEN, blocks

MOST_WORDS = 15_000
FENCE = r"^ *```.*?^ *```"
FOLDERS = "bench|cli|cmake|examples|include|plugins|python|requirements|scripts|src|tests"

each_page = pytest.mark.parametrize("page", WRITTEN, ids=lambda page: page.name)


def prose(page):
    return re.sub(FENCE, "", page.read_text(), flags=re.M | re.S)


def code(page):
    """Fenced blocks and spans."""
    return "\n".join(re.findall(rf"{FENCE}|`[^`]+`", page.read_text(), re.M | re.S))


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


@pytest.mark.parametrize("page", WRITTEN + GENERATED, ids=lambda page: str(page.relative_to(ROOT)))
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
    assert {*WRITTEN, *GENERATED} - {ROOT / link for link in links(readme)} == {readme}


def test_the_written_pages_are_short():
    """Words are counted as `wc -w` counts them, so code and the rules of tables count too."""
    assert sum(len(page.read_text().split()) for page in WRITTEN) < MOST_WORDS


def test_the_generated_pages_are_current(moekit):
    wanted = reference.pages(moekit.program)
    assert sorted(wanted) == GENERATED
    stale = [path.name for path, text in wanted.items() if path.read_text() != text]
    assert not stale, "run `make docs`"


@each_page
def test_every_block_is_run_or_says_why_not(page):
    assert page.read_text().count("```") == 2 * len(blocks(page))
    assert not re.findall(r"^(?: {4}|\t|~~~).*", prose(page), re.M), "code needs a ``` fence"
    for block in blocks(page):
        assert block.is_excused or (block.mark in ("", AS_LEADER) and block.language in LANGUAGES)
        for line in block.code.splitlines() if block.mark == BY_CI else ():
            assert f" {line.partition('#')[0].strip()}\n" in (ROOT / ".ci/run").read_text()


def sources(*folders):
    suffixes = (".c", ".h", ".py", ".mk")
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return "\n".join(path.read_text() for path in paths if path.suffix in suffixes)


def test_every_environment_variable_is_described():
    read = set(re.findall(r'"(MOEKIT_[A-Z_]+)"', sources("src", "cli", "plugins")))
    described = set(re.findall(r"MOEKIT_\w+", "\n".join(map(code, WRITTEN))))
    assert "MOEKIT_MEMORY" in read
    assert not read - described


def test_the_sources_name_only_pages_that_exist():
    named = set(re.findall(r"\bdocs/[\w./-]+\.md", sources(*FOLDERS.split("|"))))
    assert not [name for name in named if not (ROOT / name).exists()]
