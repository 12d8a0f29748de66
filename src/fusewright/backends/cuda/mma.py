"""NVIDIA's MMA atoms: wgmma and mma.sync, with the layouts that the PTX manual gives for their fragments."""

from __future__ import annotations

from fusewright.codegen.printer import c_type
from fusewright.ir import dtypes as dt
from fusewright.ir.dtypes import accumulator_dtype
from fusewright.ir.target import Target
from fusewright.kernel.layout import Layout, Mode
from fusewright.kernel.mma import MmaAtom, MmaRequest

_PTX = {
    dt.float16: "f16", dt.bfloat16: "bf16", dt.float32: "tf32", dt.float64: "f64", dt.float8_e4m3fn: "e4m3",
    dt.float8_e5m2: "e5m2", dt.int8: "s8", dt.uint8: "u8",
}  # fmt: skip
#: Each accumulator's type in PTX, and its constraint in inline assembly.
_ACCUMULATORS = {dt.float32: ("f32", "f"), dt.int32: ("s32", "r"), dt.float64: ("f64", "d")}
_QUADS, _LOWER_ROWS = Mode(8, "row", 1), Mode(2, "row", 8)
#: A 16 x 8 accumulator. Each quad of lanes shares two rows that are 8 apart, and each lane has two adjacent columns.
_ACCUMULATOR = Layout((Mode(4, "column", 2), _QUADS), (Mode(2, "column", 1), _LOWER_ROWS))


def _operand(request: MmaRequest) -> Layout:
    """The layout of 16 rows or columns of either operand."""
    per_word = 32 // request.dtypes[0].bits
    if request.dtypes[0] is dt.float64:
        return Layout((Mode(4, "column", 1), _QUADS), (_LOWER_ROWS,))
    # Any order of K will do if A and B agree. The accumulator's also puts transposed loads in distinct banks.
    if per_word == 1 and (request.is_chained or all(request.transposed)):
        return Layout(_ACCUMULATOR.lanes, (_LOWER_ROWS, Mode(2, "column", 1)))
    in_word = (Mode(per_word, "column", 1),) if per_word > 1 else ()
    return Layout((Mode(4, "column", per_word), _QUADS), (*in_word, _LOWER_ROWS, Mode(2, "column", 4 * per_word)))


def _registers(first: int, count: int, step: int = 1) -> str:
    return "{" + ", ".join(f"%{first + i * step}" for i in range(count)) + "}"


def _function(name: str, parameters: str, on_gpu: str, on_emulator: str) -> str:
    return f"INLINE void {name}({parameters}) {{\n#ifdef __CUDA_ARCH__\n  {on_gpu}\n#else\n  {on_emulator}\n#endif\n}}"


def _wgmma(request: MmaRequest) -> MmaAtom:
    (a, b), n, flags = request.dtypes, request.columns, list(map(int, request.transposed))
    k, total, count = 256 // a.bits, accumulator_dtype(a), n // 2
    kind, constraint = _ACCUMULATORS[total]
    inputs = [f'"r"(a[{i}])' for i in range(4)] if request.is_chained else ['"l"(a)']
    left, b_at = _registers(count, 4) if request.is_chained else f"%{count}", count + len(inputs)
    options = ", 1, 1" if a.kind == "f" else ""  # neither operand is negated
    if a.bits == 16:  # only an operand in shared memory can be transposed
        options += f", {flags[1]}" if request.is_chained else f", {flags[0]}, {flags[1]}"
    instruction = f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.{kind}.{_PTX[a]}.{_PTX[b]}"
    text = f"setp.ne.u32 adds, %{b_at + 1}, 0; {instruction} {_registers(0, count)}, {left}, %{b_at}, adds{options};"
    outputs = ", ".join(f'"+{constraint}"(d[{i}])' for i in range(count))
    name = f"wgmma_m64n{n}k{k}_{'rs' if request.is_chained else 'ss'}{'_transposed' if flags[0] else ''}"
    spelling = _function(
        name,
        f"{c_type(total)}* d, {'const u32*' if request.is_chained else 'u64'} a, u64 b, u32 accumulates",
        f'asm volatile("{{ .reg .pred adds; {text} }}" : {outputs} : {", ".join(inputs)}, "l"(b), "r"(accumulates));',
        f'emulate_wgmma(d, {n}, {{"{a}", {flags[0]}, a}}, {{"{b}", {flags[1]}, b}}, accumulates);',
    )
    layout, in_registers = _ACCUMULATOR.repeated("column", n // 8), _operand(request) if request.is_chained else None
    return MmaAtom(name, "async", k, layout, in_registers, None, spelling, request.transposed)


def _mma_sync(request: MmaRequest, target: Target) -> MmaAtom:
    """A 16 x 16 atom of two instructions side by side, so that both operands load alike."""
    (a, b), operand = request.dtypes, _operand(request)
    k, words = operand.extent("column"), 2 if a is dt.float64 else 4
    total, names = (dt.float64, ("widened",) * 2) if request.is_widened else (accumulator_dtype(a), (a, b))
    (kind, constraint), word = _ACCUMULATORS[total], "d" if total is dt.float64 else "r"
    operand_types = "f64.f64" if total is dt.float64 else f"{_PTX[a]}.{_PTX[b]}"
    form = f"mma.sync.aligned.m{{}}n8k{k}.row.col.{kind}.{operand_types}.{kind}"
    # Each piece is its rows, then its registers of the accumulator, of A and of B.
    pieces = [
        (16, _registers(4 * n, 4), _registers(8, words), _registers(8 + words + n, words // 2, 2)) for n in (0, 1)
    ]
    if a is dt.float64 and target.arch < 90:
        pieces = [(8, _registers(2 * i, 2), _registers(8 + i % 2, 1), _registers(10 + i // 2, 1)) for i in range(4)]
    text = " ".join(f"{form.format(rows)} {sums}, {left}, {right}, {sums};" for rows, sums, left, right in pieces)
    operand_word = "fw_to_tf32({}[{}])" if a is dt.float32 and request.tf32 else "{}[{}]"
    operand_word = "fw_get<double>({}, {})" if a is dt.float64 else operand_word
    operand_word = "(double)fw_get<float>({}, {})" if request.is_widened else operand_word
    outputs = ", ".join(f'"+{constraint}"(d[{i}])' for i in range(8))
    inputs = ", ".join(f'"{word}"({operand_word.format(x, i)})' for x in "ab" for i in range(words))
    name, parameters = f"mma_m16n16k{k}", f"{c_type(total)}* d, const u32* a, const u32* b"
    on_gpu = f'asm("{text}" : {outputs} : {inputs});'
    spelling = _function(name, parameters, on_gpu, f'emulate_mma_sync(d, "{names[0]}", a, "{names[1]}", b);')
    if a is dt.float32 and not (request.tf32 or request.is_widened):
        spelling += f"\nINLINE void mma_3xtf32({parameters}) {{ fw_mma_3xtf32<{name}>(d, a, b); }}"
        name = "mma_3xtf32"
    addresses = None
    if a is not dt.float64 and not (a is dt.float32 and request.is_chained):
        second_half = Mode(2, "column", k // 2)
        k_major, transposed = (Mode(16, "row", 1), second_half), (Mode(8, "column", 1), _LOWER_ROWS, second_half)
        addresses = Layout(k_major, ()), Layout(transposed, ())
    layout = _ACCUMULATOR.repeated("column", 2)
    return MmaAtom(name, "sync", k, layout, operand, operand, spelling, load_addresses=addresses, interleaves_b=True)


def mma_atom(request: MmaRequest, target: Target) -> MmaAtom:
    return _wgmma(request) if request.kind == "async" else _mma_sync(request, target)
