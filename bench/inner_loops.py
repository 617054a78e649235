"""llvm-mca's estimate for the kernels' inner loops, as a share of the peak of their multiplying
instruction. It reads compiled objects, so it needs none of the CPUs that it speaks of."""

import argparse
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ITERATIONS = 50


@dataclass(frozen=True)
class Level:
    name: str
    triple: str
    cpus: tuple[str, ...]
    dot: str  # an instruction each, whose rate is the peak
    fma: str


X86, ARM = "x86_64", "aarch64"
BROADCAST, FMLA = "(%rax){1to16}, %zmm1, %zmm2", "fmla v0.4s, v1.4s, v2.s[0]"
NEOVERSE = ("neoverse-n1", "neoverse-n2", "neoverse-v1", "neoverse-v2")
LEVELS = (
    Level("avx_vnni", X86, ("alderlake",), "{vex} vpdpbusd %ymm0, %ymm1, %ymm2", ""),
    Level(
        "avx512",
        X86,
        ("cascadelake", "sapphirerapids", "znver4"),
        f"vpdpbusd {BROADCAST}",
        f"vfmadd231ps {BROADCAST}",
    ),
    Level("neon", ARM, NEOVERSE, "sdot v0.4s, v1.16b, v2.4b[0]", FMLA),
    Level("i8mm", ARM, NEOVERSE[1:], "smmla v0.4s, v1.16b, v2.16b", ""),
)

# A label, the functions that may serve it, and whether to take their widest loop or narrowest.
ROWS = (
    ("Q4_K", ("gemm_integers_32",), True),
    ("Q5_K, IQ4_XS", ("gemm_floats_32", "gemm_integers_32"), True),
    ("Q6_K", ("gemm_floats_16", "gemm_integers_16"), True),
    ("Q2_K, Q3_K", ("gemm_folded",), True),
    ("Q4_0, Q8_0, MXFP4", ("gemm_terms_32",), True),
    ("NVFP4", ("gemm_terms_16",), True),
    ("floats", ("gemm_widened",), True),
    ("Q4_K, one token", ("gemv_sub_u4_32",), False),
    ("Q8_0, one token", ("gemv_s8_32",), False),
    ("BF16, one token", ("gemv_bf16",), False),
)


@dataclass(frozen=True)
class Loop:
    function: str
    lines: tuple[str, ...]
    peak: str

    @property
    def products(self) -> int:
        stem = re.match(r"(?:\{vex\} )?([a-z]+)", self.peak)
        assert stem
        return sum(stem[1] in line for line in self.lines)

    @property
    def stack_accesses(self) -> int:
        """Spills, and what a kernel keeps on the stack by design."""
        return sum(bool(re.search(r"\(%rsp\)|\[sp\b|\[x29\b", line)) for line in self.lines)


def output_of(*command: str, text: str = "") -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def innermost_loops(listing: str) -> Iterator[tuple[str, ...]]:
    """The runs of instructions that end in a jump to their own start, and have no other."""
    run: dict[int, str] = {}
    for address, line in re.findall(r"^ *([0-9a-f]+):\s+(.*)$", listing, re.MULTILINE):
        if not re.match(r"(j\w+|b|b\.\w+|[ct]bn?z|bl|callq|retq?)(\s|$)", line):
            run[int(address, 16)] = re.sub(r"\s+(# |//|<).*", "", line)
            continue
        target = re.search(r"0x([0-9a-f]+) <", line)
        if target and (start := int(target[1], 16)) in run:
            yield tuple(text for at, text in run.items() if at >= start)
        run = {}


def loops_of(level: Level, builds: list[Path], llvm: str) -> Iterator[Loop]:
    for path in sorted(p for build in builds for p in build.rglob(f"*_{level.name}.c.o")):
        if "moekit_objects.dir" not in path.parts:
            continue
        listing = output_of(f"llvm-objdump{llvm}", "-d", "--no-show-raw-insn", str(path))
        pieces = re.split(r"^[0-9a-f]+ <(\w+).*>:$", listing, flags=re.MULTILINE)
        peak = level.dot if path.name.startswith("integer") else level.fma
        for function, body in zip(pieces[1::2], pieces[2::2], strict=True):
            loops = (Loop(function, lines, peak) for lines in innermost_loops(body))
            yield from (loop for loop in loops if peak and loop.products >= 8)


def estimate(level: Level, cpu: str, loop: Loop, llvm: str) -> str:
    def measure(lines: tuple[str, ...], figure: str) -> float:
        target = (f"-mtriple={level.triple}", f"-mcpu={cpu}", f"-iterations={ITERATIONS}")
        report = output_of(f"llvm-mca{llvm}", *target, text="\n".join(lines))
        return float(report.partition(figure)[2].split()[0])

    cycles = measure(loop.lines, "Total Cycles:") / ITERATIONS
    least = measure((loop.peak,) * loop.products, "Block RThroughput:")
    return f"{cycles:.0f} = {least / cycles:.0%}"


def chosen(loops: list[Loop]) -> Iterator[tuple[str, Loop]]:
    for label, functions, widest in ROWS:
        for function in functions:
            if found := [loop for loop in loops if loop.function == function]:
                yield label, (max if widest else min)(found, key=lambda loop: loop.products)
                break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="+", type=Path, help="CMake's build folders")
    parser.add_argument("--llvm", default="-19", help="the suffix of LLVM's programs")
    parser.add_argument("--every", metavar="REGEX", help="every loop of these functions instead")
    arguments = parser.parse_args()
    for level in LEVELS:
        loops = list(loops_of(level, arguments.builds, arguments.llvm))
        if not loops:
            continue
        rows = list(chosen(loops))
        if arguments.every:
            rows = [(x.function, x) for x in loops if re.search(arguments.every, x.function)]
        heads = (level.name.replace("_", "-"), "products", "instructions", "stack", *level.cpus)
        print("\n| " + " | ".join(heads) + " |\n" + "| --- " * len(heads) + "|")
        for label, loop in rows:
            counts = (loop.products, len(loop.lines), loop.stack_accesses)
            estimates = (estimate(level, cpu, loop, arguments.llvm) for cpu in level.cpus)
            print("| " + " | ".join((label, *map(str, counts), *estimates)) + " |")


if __name__ == "__main__":
    main()
