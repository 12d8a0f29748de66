"""The PTX of the tensor cores' one instruction in a kernel. Its operands are too many to list in a header."""

from __future__ import annotations

from fusewright.ir import dtypes as dt
from fusewright.ir.dtypes import DType

_PTX = {
    dt.float16: "f16", dt.bfloat16: "bf16", dt.float32: "tf32", dt.float8_e4m3fn: "e4m3", dt.float8_e5m2: "e5m2",
    dt.int8: "s8", dt.uint8: "u8",
}  # fmt: skip


def _totals(dtype: DType, count: int) -> tuple[str, str, str]:
    """Their type, their places in the instruction, and their constraints."""
    kind, letter = ("f32", "f") if dtype.kind == "f" else ("s32", "r")
    places = ", ".join(f"%{i}" for i in range(count))
    return kind, f"{{{places}}}", ", ".join(f'"+{letter}"(sums[{i}])' for i in range(count))


def for_warpgroups(left: DType, right: DType, width: int, turned: tuple[bool, bool]) -> list[str]:
    count = width // 2
    kind, places, constraints = _totals(left, count)
    name = f"wgmma.mma_async.sync.aligned.m64n{width}k{256 // left.bits}.{kind}.{_PTX[left]}.{_PTX[right]}"
    options = ", 1, 1" * (left.kind == "f") + f", {turned[0]:d}, {turned[1]:d}" * (left.bits == 16)
    text = f"setp.ne.u32 adds, %{count + 2}, 0; {name} {places}, %{count}, %{count + 1}, adds{options};"
    return [
        "static INLINE void instruction(Total* sums, u64 left, u64 right, u32 adds) {",
        f'  asm volatile("{{ .reg .pred adds; {text} }}"',
        f'               : {constraints} : "l"(left), "l"(right), "r"(adds));',
        "}",
    ]


def from_registers(head: str, dtype: DType, width: int) -> list[str]:
    """A warpgroup's, with the left factor in registers and the right one turned. `head` begins its signature."""
    count = width // 2
    _, places, constraints = _totals(dtype, count)
    name = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{_PTX[dtype]}.{_PTX[dtype]}"
    left = ", ".join(f"%{count + i}" for i in range(4))
    text = f"setp.ne.u32 adds, %{count + 5}, 0; {name} {places}, {{{left}}}, %{count + 4}, adds, 1, 1, 1;"
    return [
        f"static INLINE void {head}, Total* sums, const u32* a, u64 right, u32 adds) {{",
        f'  asm volatile("{{ .reg .pred adds; {text} }}"',
        f'               : {constraints} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(right), "r"(adds));',
        "}",
    ]


def for_warps(left: DType, right: DType, arch: int) -> list[str]:
    head = "static INLINE void instruction(Total* sums, const Piece* a, Piece b0, Piece b1) {"
    if left is not dt.float64:
        kind, places, constraints = _totals(left, 4)
        name = f"mma.sync.aligned.m16n8k{256 // left.bits}.row.col.{kind}.{_PTX[left]}.{_PTX[right]}.{kind}"
        factors = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1)'
        line = f'  asm("{name} {places}, {{%4, %5, %6, %7}}, {{%8, %9}}, {places};" : {constraints} : {factors});'
        return ["typedef u32 Piece;", head, line, "}"]
    form = "mma.sync.aligned.{}.row.col.f64.f64.f64.f64"
    halves = " ".join(
        f"{form.format('m8n8k4')} {{{both}}}, {{{a}}}, {{%6}}, {{{both}}};"
        for both, a in (("%0, %1", "%4"), ("%2, %3", "%5"))
    )
    whole = f"{form.format('m16n8k4')} {{%0, %1, %2, %3}}, {{%4, %5}}, {{%6}}, {{%0, %1, %2, %3}};"
    operands = '"+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3]) : "d"(a[0]), "d"(a[1]), "d"(b0)'
    return ["typedef double Piece;", head, f'  asm("{whole if arch >= 90 else halves}" : {operands});', "}"]
