"""What the compiler made of the kernels, in builds that this processor may not be able to run."""

import platform
import re
import shutil
import subprocess

import pytest

from hal_backends.cpu import _native

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86-64")


def disassemble(isa):
    command = ["objdump", "-d", "--no-show-raw-insn", _native.path_of(isa)]
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def inner_loops(code):
    """The instructions from each backward jump's target to that jump, if they hold no other backward jump."""
    instructions = [(int(at, 16), text) for at, text in re.findall(r"^ +([0-9a-f]+):\t(.*)$", code, re.MULTILINE)]
    index_of = {at: index for index, (at, _) in enumerate(instructions)}
    last_end = -1
    for end, (at, text) in enumerate(instructions):
        if (jump := re.match(r"j\w+ +([0-9a-f]+) ", text)) and (target := int(jump[1], 16)) < at:
            if index_of.get(target, -1) > last_end:
                yield [text for _, text in instructions[index_of[target] : end]]
            last_end = end


def count(pattern, loop):
    return sum(bool(re.search(pattern, text)) for text in loop)


def test_each_library_holds_only_its_own_instructions():
    """AVX-512 must be built even where it cannot run; its instructions in a narrower build would crash old machines."""
    found = {}
    for isa in ("plain", "avx2", "avx512", "avx512_bf16"):
        code = disassemble(isa)
        widest = next(name for name in ("zmm", "ymm", "xmm") if f"%{name}" in code)
        found[isa] = widest, sum(name in code for name in ("vdpbf16ps", "vpdpbusd", "vcvtne2ps2bf16"))
    assert found == {"plain": ("xmm", 0), "avx2": ("ymm", 0), "avx512": ("zmm", 0), "avx512_bf16": ("zmm", 3)}


@pytest.mark.parametrize(
    ("isa", "product", "per_round"),
    [
        ("avx2", "vfmadd", 48),
        ("avx512", "vfmadd", 48),
        ("avx512_bf16", "vdpbf16ps", 24),
        ("avx512_bf16", "vpdpbusd", 24),
    ],
)
def test_the_widest_tiles_keep_their_sums_in_registers(isa, product, per_round):
    """A spill changes no result, and can halve the speed."""
    if b"clang version" in _native.path_of(isa).read_bytes():
        pytest.skip("the tiles are fitted to GCC")
    loops = [loop for loop in inner_loops(disassemble(isa)) if count("prefetch", loop)]
    tiles = [loop for loop in loops if count(product, loop) == per_round and not count("vbroadcast|vperm", loop)]
    assert tiles
    assert [count(r"%[yz]mm\d+,.*\(%r[sb]p\)$", loop) for loop in tiles] == [0] * len(tiles)
    assert max(count(r"vmov\w+ +%[yz]mm\d+,%[yz]mm", loop) for loop in tiles) <= per_round // 4
