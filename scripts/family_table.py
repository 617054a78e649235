"""Rewrites the tables of docs/families.md from the library's own table of families.

usage: build/moekit families --json | python3 scripts/family_table.py
"""

import json
import re
import sys
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "families.md"
TABLE = re.compile(r"^\| Family \| `model_type` \|.*\n(?:\|.*\n)*", re.M)


def table(rows: list[list[str]], *last_headings: str) -> str:
    headings = ["Family", "`model_type`", "GGUF architecture", *last_headings]
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def updated_page(listing: str) -> str:
    """The page's first table of families has those that run, and its second the refused ones."""
    running, refused = [], []
    for family in map(json.loads, listing.splitlines()):
        row = [family["name"]]
        for key in ("model_types", "architectures"):
            row.append(", ".join(f"`{name}`" for name in family[key]))
        if family["refusal"]:
            refused.append([*row, family["refusal"]])
        else:
            activation = family["activation"] + ("" if family["gated"] else ", no gate")
            running.append([*row, family["score"], activation])
    before, between, after = TABLE.split(PAGE.read_text())
    return before + table(running, "Score", "Activation") + between + table(refused, "Why") + after


if __name__ == "__main__":
    PAGE.write_text(updated_page(sys.stdin.read()))
