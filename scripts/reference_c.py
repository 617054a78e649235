"""Turns C headers into Markdown: each declaration, and then its comment as prose."""

import re
from collections.abc import Iterator
from pathlib import Path

COMMENT = r"^/\*(?:[^*]|\*(?!/))*\*/\n"  # one that begins a line
BOILERPLATE = (
    r"^#ifdef __cplusplus\n.*\n#endif\n",
    r"^#ifndef (\w+_H)\n#define \1\n",
    r"^#include .*\n",
    r"^#define MOEKIT_API .*\n",
    r"#endif\n\Z",
    r"^MOEKIT_API ",
)


def prose(comment: str) -> str:
    """Paragraphs that are indented keep their layout, as blocks of text."""
    text = re.sub(r"^(/\*| \*)( |$)", "", comment.strip().removesuffix("*/"), flags=re.M)
    paragraphs = []
    for paragraph in text.strip().split("\n\n"):
        if re.search(r"^  ", paragraph, re.M) and not re.search(r"^- ", paragraph, re.M):
            paragraphs.append(f"```text\n{paragraph}\n```")
        else:
            paragraphs.append(escaped(paragraph))
    return "\n\n".join(paragraphs)


def escaped(text: str) -> str:
    """Outside backquotes, Markdown would take * for emphasis and < for the start of a tag."""
    return re.sub(r"(`[^`]*`)|([*<])", lambda found: found[1] or "\\" + found[2], text)


def split_header(header: Path) -> tuple[str, str]:
    """The comment at the top, and the rest."""
    _, comment, rest = re.split(f"({COMMENT})", header.read_text(), maxsplit=1, flags=re.M)
    return comment, rest


def introduction(header: Path) -> str:
    return prose(split_header(header)[0])


def declarations(header: Path) -> Iterator[str]:
    text = split_header(header)[1]
    # A prototype's further lines are aligned with its first, which is about to lose its prefix.
    text = re.sub(r"^MOEKIT_API [^;]*;", lambda found: found[0].replace("\n" + " " * 11, "\n"),
                  text, flags=re.M)  # fmt: skip
    for pattern in BOILERPLATE:
        text = re.sub(pattern, "", text, flags=re.M)
    text = re.sub(r"static inline (.*\)) \{\s*MOEKIT_RETURN_DEFAULTS\(\w+\);\s*\}", r"\1;", text)
    # A comment covers the code up to the next comment or blank line that is not inside a struct.
    for piece in re.split(r"\n\n+(?=\S)|\n(?=/\*)", text):
        comment = re.match(COMMENT, piece + "\n")
        if code := piece[comment.end() if comment else 0 :].strip():
            yield f"```c\n{code}\n```"
        if comment:
            yield prose(comment[0])


def page(folder: Path) -> Iterator[str]:
    # The header that includes the others comes first, and then the one that all of them need.
    first = [folder / "moekit.h", folder / "base.h"]
    headers = first + sorted(set(folder.glob("*.h")) - set(first))
    yield "# The C API"
    yield " · ".join(f"[{header.name}](#{header.stem}h)" for header in headers)
    for header in headers:
        yield f"## {header.name}"
        yield introduction(header)
        yield from declarations(header)
