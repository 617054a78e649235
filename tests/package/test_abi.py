"""The binding's copies of structs, enums and prototypes agree with the headers."""

import ctypes
import re
from typing import get_args

import pytest
from support import ROOT, output_of

from moekit import _interrupts, _library, _structs

HEADER_PATHS = [path for path in sorted(ROOT.glob("include/moekit/*.h")) if path.name != "mpi.h"]
HEADERS = "".join(header.read_text() for header in HEADER_PATHS)
CODE = re.sub(r"/\*.*?\*/", "", HEADERS, flags=re.DOTALL)
ENUMS = {
    _structs.Status: ("moekit_status", "ERR_"),
    _structs.Precision: ("moekit_precision", "PRECISION_"),
    _structs.Quantize: ("moekit_quantize", "QUANTIZE_"),
    _structs.Codebooks: ("moekit_codebooks", "CODEBOOKS_"),
    _structs.Score: ("moekit_score", "SCORE_"),
    _structs.GroupScore: ("moekit_group_rank", "GROUP_"),
    _structs.Activation: ("moekit_activation", ""),
    _structs.DeviceKind: ("moekit_device_kind", "DEVICE_"),
    _structs.Part: ("moekit_experts_part", ""),
    _structs.Projection: ("moekit_projection", ""),
    _structs.ResidualKind: ("moekit_residual_kind", "RESIDUAL_"),
}
IRREGULAR = {
    "ok": "OK",
    "all": "ALL_EXPERTS",
    "routed": "ROUTED_EXPERTS",
    "shared": "SHARED_EXPERT",
}
NUMBERS = {
    "void": None,
    "bool": ctypes.c_bool,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "int64_t": ctypes.c_int64,
    "char *": ctypes.c_char_p,
}


def c_name(kind):
    return "moekit" + re.sub("[A-Z]", r"_\g<0>", kind.__name__.removesuffix("Handle")).lower()


STRUCTS = {
    c_name(kind): kind
    for kind in vars(_structs).values()
    if isinstance(kind, type) and "_fields_" in vars(kind)
}
HANDLES = {c_name(kind): kind for kind in _library.Handle.__subclasses__()}


def compiler_agrees(facts, folder):
    lines = [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    (folder / "facts.c").write_text("\n".join(lines))
    includes = [f"-include{header}" for header in HEADER_PATHS]
    output_of("cc", "-fsyntax-only", f"-I{ROOT}/include", *includes, folder / "facts.c")


@pytest.mark.parametrize("name", STRUCTS)
def test_struct(name, tmp_path):
    kind = STRUCTS[name]
    facts = [f"sizeof({name}) == {ctypes.sizeof(kind)}"]
    for field, field_type in kind._fields_:
        member = f"(({name} *)0)->{field}"
        facts.append(f"offsetof({name}, {field}) == {getattr(kind, field).offset}")
        facts.append(f"sizeof({member}) == {ctypes.sizeof(field_type)}")
        is_float = int(field_type is ctypes.c_float)
        facts.append(f"_Generic({member}, float: 1, default: 0) == {is_float}")
    compiler_agrees(facts, tmp_path)


def members(enum):
    return re.findall(r"MOEKIT_\w+", re.search(rf"enum {enum} {{(.*?)}}", CODE, re.DOTALL)[1])


def test_enums(tmp_path):
    facts = [f"MOEKIT_MAX_THREADS == {_structs.MAX_THREADS}"]
    facts += [f"MOEKIT_{name} == {value}" for value, name in enumerate(_library.FORMATS)]
    assert len(_library.FORMATS) == len(members("moekit_format"))
    for literal, (enum, prefix) in ENUMS.items():
        assert len(get_args(literal)) == len(members(enum))
        for value, name in enumerate(get_args(literal)):
            facts.append(f"MOEKIT_{IRREGULAR.get(name, prefix + str(name).upper())} == {value}")
    compiler_agrees(facts, tmp_path)


def ctype_of(declaration):
    base, stars = re.match(r"\s*(?:const )?(\w+)\s*(\**)", declaration).groups()
    if base == "moekit_interrupt_check":
        return _interrupts.Check
    if (base, stars) == ("void", "*"):
        return ctypes.c_void_p
    if base in HANDLES:
        return HANDLES[base] if stars == "*" else ctypes.POINTER(HANDLES[base])
    if base in STRUCTS:
        return ctypes.POINTER(STRUCTS[base])
    if base.startswith("moekit_"):
        return ctypes.c_void_p if stars else ctypes.c_int
    return _library.Data if stars and base != "char" else NUMBERS[f"{base} {stars}".strip()]


def test_prototypes():
    for name, signature in _library.SIGNATURES.items():
        result, parameters = re.search(
            rf"MOEKIT_API ([\w *]+)moekit_{name}\(([^)]*)", CODE
        ).groups()
        declared = [result, *(each for each in parameters.split(",") if each != "void")]
        owning = [_library.CacheHandle if t is _library.BorrowedCache else t for t in signature]
        assert owning == list(map(ctype_of, declared)), name
