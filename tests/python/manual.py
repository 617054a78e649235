"""The manual's pages, and the blocks of code in them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WRITTEN = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
GENERATED = sorted(ROOT.glob("docs/reference/*.md"))
LANGUAGES = ("sh", "python", "c")  # those that tests/docs can run

# What a comment on the line before a block may say, besides "not run: REASON".
BY_CI = "run by .ci/run"
AS_LEADER = "run as the leader of a cluster"


@dataclass
class Block:
    language: str
    code: str
    mark: str  # the comment before it, or ""

    @property
    def is_excused(self):
        return self.mark == BY_CI or bool(re.fullmatch(r"not run: \S.*", self.mark))


def blocks(page):
    found = re.findall(
        r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", page.read_text(), re.M | re.S
    )
    return [Block(language, code, mark) for mark, language, code in found]
