"""Compares two versions of the public headers, as binaries and as sources see them.

abidiff reads types from debug information, which a release build lacks. So it is given a small
library that holds a pointer to each public function. That reaches every public type, and leaves the
handles opaque, as they are to a caller.
"""

import copy
import re
import subprocess
from xml.etree import ElementTree

from installation import output_of


def header_text(headers):
    return "".join(path.read_text() for path in sorted(headers.glob("moekit/*.h")))


def includes(headers):
    return [f"#include <moekit/{path.name}>" for path in sorted(headers.glob("moekit/*.h"))]


def complaints_of(*command):
    """Empty if the command succeeds."""
    done = subprocess.run(command, capture_output=True, text=True)
    return f"{done.stdout}{done.stderr}exit status {done.returncode}" if done.returncode else ""


def describe(headers, folder):
    """abidw's XML for these headers."""
    functions = re.findall(r"^MOEKIT_API [^(]*\b(moekit_\w+)\(", header_text(headers), re.M)
    pointers = [f"__typeof__({name}) *pointer_to_{name};" for name in functions]
    source, library = folder / "pointers.c", folder / "pointers.so"
    source.write_text("\n".join(includes(headers) + pointers))
    output_of("mpicc", "-g", "-shared", "-fPIC", f"-I{headers}", source, "-o", library)
    return ElementTree.fromstring(output_of("abidw", library))


def public_structs(types):
    """By name. A handle has no fields, and is left out."""
    structs = {struct.get("name"): struct for struct in types.iter("class-decl") if len(struct)}
    return {name: struct for name, struct in structs.items() if name.startswith("moekit_")}


def bits(struct):
    return int(struct.get("size-in-bits"))


def first_bit(member):
    return int(member.get("layout-offset-in-bits", 0))


def flatten_renamed_fields(types):
    """Replaces a union of one field's names by the field. abidiff may report such a union."""
    for struct in public_structs(types).values():
        for member in struct.findall("data-member"):
            if not member[0].get("name"):
                names = types.findall(f".//union-decl[@id='{member[0].get('type-id')}']//var-decl")
                if len({name.get("type-id") for name in names}) == 1:
                    member[0] = names[-1]


class Interface:
    """What a release's headers declare."""

    def __init__(self, headers, folder):
        self.headers, self.folder = headers, folder
        self.types = describe(headers, folder)
        self.structs = public_structs(self.types)

    def fields(self, struct, start=0):
        """Each one's name and offset in bytes."""
        for member in struct.findall("data-member"):
            offset = start + first_bit(member) // 8
            name, kind = (member[0].get(key) for key in ("name", "type-id"))
            if name:
                yield name, offset
            else:  # an anonymous union, which gives one field two names
                yield from self.fields(self.types.find(f".//*[@id='{kind}']"), offset)

    def may_grow(self, name):
        return name in self.structs and ("size", 0) in self.fields(self.structs[name])

    def cut_off_growth(self, types):
        """Drops the fields that were added at the end of a struct that begins with its size.

        abidiff has a suppression for that, but in version 2.2 it also hides a changed field.
        """
        for name, struct in public_structs(types).items():
            if self.may_grow(name):
                end = min(bits(struct), bits(self.structs[name]))
                struct[:] = [member for member in struct if first_bit(member) < end]
                struct.set("size-in-bits", str(end))

    def binary_changes(self, headers):
        """abidiff's report, which is empty if there are only additions."""
        old, new = self.folder / "old.abi", self.folder / "new.abi"
        for path, types in [
            (old, copy.deepcopy(self.types)),
            (new, describe(headers, self.folder)),
        ]:
            flatten_renamed_fields(types)
            self.cut_off_growth(types)
            # libabigail tells its format by the first bytes, down to the kind of quotes.
            path.write_text(ElementTree.tostring(types, "unicode").replace('"', "'"))
        return complaints_of("abidiff", "--no-added-syms", old, new)

    def facts(self):
        """What source code can observe: names, which abidiff lets change, and their values."""
        for name, struct in self.structs.items():
            yield f"sizeof(struct {name}) >= {bits(struct) // 8}"
            for field, offset in self.fields(struct):
                yield f"offsetof({name}, {field}) == {offset}"
        for enumerator in self.types.iter("enumerator"):
            yield f"{enumerator.get('name')} == {enumerator.get('value')}"
        for alias in self.types.iter("typedef-decl"):
            if alias.get("name").startswith("moekit_"):
                yield f"sizeof({alias.get('name')} *)"
        text = header_text(self.headers)
        for name, value in re.findall(r"^#define (MOEKIT_\w+) (\d+|INT64_MAX)", text, re.M):
            if not name.startswith("MOEKIT_VERSION_"):
                yield f"{name} == {value}"
        for name in re.findall(r"^(?:MOEKIT_API|static inline) [^(]*\b(moekit_\w+)\(", text, re.M):
            yield f"sizeof(&{name})"

    def source_changes(self, headers):
        """The compiler's errors, where a released name is gone or means something else."""
        assertions = [f'_Static_assert({fact}, "{fact}");' for fact in self.facts()]
        source = self.folder / "facts.c"
        source.write_text("\n".join(includes(self.headers) + assertions))
        return complaints_of("mpicc", "-fsyntax-only", f"-I{headers}", source)
