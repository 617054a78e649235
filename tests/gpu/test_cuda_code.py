"""What can be checked of the compiled CUDA kernels without a GPU. It needs cuobjdump.

The compiler can spoil the kernels in these ways:

- If a wgmma is left in flight over a loop's end, or several heights share their sums, ptxas
  serialises every wgmma. It says so only in a line with a code from C7500.
- If weights are loaded with .nc, ptxas moves the loads below the wait for the previous kernel.
- Registers spill if a loop lies around the switch over layouts, or many values live across it.
- If the wgmma kernel starts with fewer than 168 registers, handing them over can wait for ever.
"""

import functools
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BINARIES = Path(os.environ.get("MOEKIT_BUILD", ROOT / "build")) / "gpu"
TENSOR_CARDS = {"80", "86", "89", "90", "100", "120"}
CARDS = {"portable": TENSOR_CARDS | {"75"}, "wgmma": {"90a"}}
CARDS |= dict.fromkeys(["pack", "routing", "gemv", "mma"], TENSOR_CARDS)
LAYOUTS = re.findall(r"X\((\w+), MK_CUDA", (ROOT / "src/gpu/cuda/contract.h").read_text())

# Instructions that decode one fragment. Loops may have only a fixed number more, which is about a
# tenth above what CUDA 13.0 makes.
DECODING = {"bf16": 0, "int4_symmetric": 10, "int2": 14, "int4": 15, "fp8": 16, "mxfp4": 16}
DECODING |= {"int8": 16, "nvfp4": 17, "q4_k": 17, "q2_k": 20, "int3": 26, "int5": 26, "int6": 26}
DECODING |= {"q3_k": 28, "q6_k": 28}


def report(program):
    """Each kernel's card, name, spilled bytes and registers, as ptxas gave them."""
    text = (BINARIES / f"{program}.fatbin.log").read_text()
    pattern = r"entry function '(\w+)' for 'sm_(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) reg"
    found = re.findall(pattern, text, re.S)
    return [(card, name, int(spilled), int(used)) for name, card, spilled, used in found]


@functools.cache
def kernels(program, card):
    """For each kernel, its instructions as (address, opcode, operands)."""
    words = ["cuobjdump", "-sass", "-arch", f"sm_{card}", BINARIES / f"{program}.fatbin"]
    text = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([\w.]+)([^;]*);"
    return {
        code.split()[0]: [(int(at, 16), op, rest) for at, op, rest in re.findall(pattern, code)]
        for code in text.split("Function : ")[1:]
    }


def loops(code, wanted):
    """The opcodes of each innermost loop that holds a `wanted` instruction."""
    marked = [at for at, op, _ in code if op.startswith(wanted)]
    jumps = [(re.search(r"0x(\w+)\s*$", rest), at) for at, op, rest in code if op.startswith("BRA")]
    spans = [(int(target[1], 16), at) for target, at in jumps if target]
    # A wait that fails jumps back from the kernel's end, with an EXIT between. That is no loop.
    exits = [at for at, op, _ in code if op == "EXIT"]
    spans = [(a, b) for a, b in spans if any(a <= at <= b for at in marked)]
    spans = [(a, b) for a, b in spans if not any(a <= at <= b for at in exits)]
    inner = [s for s in spans if not any(s != t and s[0] <= t[0] and t[1] <= s[1] for t in spans)]
    return [[op for at, op, _ in code if a <= at <= b] for a, b in inner]


def count(ops, pattern):
    return sum(bool(re.match(pattern, op)) for op in ops)


@pytest.mark.parametrize("program", CARDS)
def test_every_card_has_native_code_with_no_spills(program):
    compiled = report(program)
    per_card = Counter(card for card, *_ in compiled)
    assert set(per_card) == CARDS[program]
    assert len(set(per_card.values())) == 1
    assert [each for each in compiled if each[2]] == []


def test_turing_gets_no_bf16_tensor_instructions():
    def tensor_instructions(card):
        return count([op for _, op, _ in kernels("portable", card)["gemm_bf16"]], "HMMA")

    assert tensor_instructions("75") == 0 < tensor_instructions("80")


@pytest.mark.parametrize("card", ["75", "80"])
@pytest.mark.parametrize("name", ["gemv", "gemv_4_bits"])
def test_the_portable_gemv_uses_its_instructions(card, name):
    ops = [op for _, op, _ in kernels("portable", card)[name]]
    assert all(count(ops, pattern) for pattern in ("IDP.4A", "SHFL", r"LDG.*\.128"))


@pytest.mark.parametrize("card", ["80", "90"])
@pytest.mark.parametrize("name", ["gemv_gate_up", "gemv_down"])
def test_gemv_loads_16_bytes_and_decodes_in_few_instructions(card, name):
    found = loops(kernels("gemv", card)[name], "HMMA")
    assert len(found) == len(LAYOUTS)
    assert all(count(ops, r"LDG.*\.NA\.128") and not count(ops, "LDS|STS|BAR") for ops in found)
    per_fragment = sorted(len(ops) / count(ops, "HMMA") for ops in found)
    allowed = sorted(DECODING[layout] + 8 for layout in LAYOUTS)
    assert all(made <= most for made, most in zip(per_fragment, allowed, strict=True))


def test_gemv_fetches_weights_before_it_waits():
    ops = [op for _, op, _ in kernels("gemv", "90")["gemv_down"]]
    order = "".join(
        "W" if ".NA." in op else "|" if op == "ACQBULK" else "M" if op.startswith("HMMA") else ""
        for op in ops
    )
    assert len(re.findall(r"W\|M", order)) == len(LAYOUTS)


@pytest.mark.parametrize("card", ["80", "90"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_mma_loops(card, layout):
    for size, tokens in ("small", 32), ("large", 96):
        (ops,) = loops(kernels("mma", card)[f"mma_{size}_{layout}"], "HMMA")
        fragments = 2 * (4 if layout == "bf16" else 8)
        assert count(ops, "HMMA") == fragments * tokens // 8
        assert count(ops, "LDSM") == count(ops, "HMMA") // 4
        assert count(ops, "BAR") == 1
        assert count(ops, "LDGSTS.E.BYPASS.128") == count(ops, "LDG") - count(ops, "LDGDEPBAR") > 0
        assert len(ops) - count(ops, "HMMA|LDSM") <= fragments * DECODING[layout] + 155


@pytest.mark.parametrize("layout", LAYOUTS)
def test_wgmma_loops(layout):
    code = kernels("wgmma", "90a")[f"wgmma_{layout}"]
    assert count([op for _, op, _ in code], "USETMAXREG") == 2
    found = loops(code, "HGMMA")
    assert len(found) == 144 // 16
    for ops in found:
        order = "".join(
            "M" if "HGMMA" in op else "|" if "WARPGROUP.DEPBAR" in op else "" for op in ops
        )
        assert order == ("MMMMMMMM|" if layout == "bf16" else "MMMMMMMM|MMMM|MMMM|")
        assert len(ops) <= count(ops, "HGMMA") * (DECODING[layout] + 1) + 80


def test_wgmma_is_not_serialised_and_has_registers_to_hand_over():
    """With fewer than 168 at the start, the multiplying warps would wait for theirs for ever."""
    assert "C75" not in (BINARIES / "wgmma.fatbin.log").read_text()
    assert {used for *_, used in report("wgmma")} == {168}
