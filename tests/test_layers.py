"""The core names no GPU vendor, architecture or warp size, and no modules import each other in a circle.

import-linter checks the order of the layers. These tests read the source, so they see comments and late imports too.
"""

import ast
import graphlib
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src/fusewright"
#: The back ends, the front ends, and the code for each array framework. Everything else is the core.
OUTSIDE_THE_CORE = ("backends/", "torch/", "cudnn/", "cutlass/", "cli/", "runtime/adapters/", "ops/libraries/")

#: Words that match a rule below, but that the core has a reason to use.
ALLOWED_WORDS = {
    "api/outside/purity.py": {"cuda"},  # torch.cuda and cupy.cuda, among the modules whose functions are not pure
    "system/cache.py": {"cubin"},  # a suffix of the files that trimming the cache may delete
}
#: Constants and variables whose 31 or 32 is unrelated to warps, although their names give no unit.
NOT_WARP_SIZES = {
    "ir/host.py": {"logical_not", "shift"},  # an opcode, and a count of bits
    "ops/attention/float8.py": {"BLOCK"},  # the block size of MXFP8
    "passes/attention.py": {"_LONG_CACHE"},
    "passes/gemv.py": {"_MOST_ROWS", "_MOST_ROWS_BESIDE_ASYNC_MMA", "_LEAST_DEPTH"},
    "passes/segments.py": {"_GPU_CHUNK_ROWS", "_CPU_CHUNK_ROWS"},
    "passes/simplify.py": {"_FEW_RUNS"},
    "passes/sorting.py": {"_FEW_RUNS"},
    "schedule/place.py": {"MOST_FLOAT32_TERMS", "_MOST_FLOAT32_TERMS_ON_CPU"},
    "schedule/auto/cpu.py": {"_LANES", "_BLOCKS"},  # the CPU's SIMD lanes
    "schedule/auto/domain.py": {"_SHORT_RUN"},
    "schedule/auto/gpu/sizes.py": {"MOST_ELEMENTS"},
    "templates/attention/config.py": {"_STEPS"},  # keys
    "templates/decode/cpu.py": {"_STEP"},  # keys
    "templates/decode/gpu.py": {"_MANY_TILES"},
    "templates/matmul/config.py": {"LEAST_COLUMNS", "_FOR_ASYNC_MMA", "_FOR_OTHERS"},  # tile shapes
    "templates/matmul/cost.py": {"_ASYNC_RATE"},
    "templates/microkernel.py": {"MOST_PANEL_COLUMNS"},
    "templates/scan/cpu.py": {"_SHORT"},
    "templates/sort/network.py": {"_MOST_ELEMENTS"},
    "templates/scalars.py": {"PARTIAL_LENGTHS"},  # columns
}

VENDOR_WORDS = re.compile(
    r"""(?<![a-z])(?:
        nvidia|cuda|nvrtc|nvcc|cubin|cublas|amd|rocm|hip|hiprtc|intel                 # vendors and their tools
        |volta|turing|ampere|hopper|blackwell|[abhv][12]00|rtx|[cr]dna\d?|mi[23]\d\dx?  # their GPUs
        |sm_?(?:\d\d+a?|(?=\{))|gfx\w*|arch\ ?(?:[=!]=|[<>]=?|in)\ ?\(?\d+              # architecture numbers
        |ptx|asm|wgmma|mma\.sync|cp\.async|[a-z]{2}matrix\.sync|ldmatrix|stmatrix|shfl|mfma|wmma  # instructions
    )(?![a-z])""",
    re.VERBOSE,
)
#: In prose, a 32 that counts lanes or threads, or that follows the word "warp".
WARP_SIZE_IN_PROSE = re.compile(r"\b32[ -](?:lane|thread|wide)|\b(?:warp|lane)s?(?: \w+){0,2} 32\b(?![ -](?:bit|byte))")
#: In C, arithmetic with 32, a mask of 31, a shift by 5, or a constant of 32. Shifts by 31 or 32 are about bits.
WARP_SIZE_IN_C = re.compile(r"(?:[%/*&=]|(?<![<>])[<>]) ?3[12]u?\b(?! ?[<>]{2})|\b32u? ?\*|(?:>>|<<) ?5u?\b")
#: A name with one of these words says what its number counts.
OTHER_UNITS = re.compile(r"bits|bytes|registers|axes|banks|dtype", re.IGNORECASE)


def vendor_words(text):
    for number, line in enumerate(text.splitlines(), 1):
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", line).lower()  # so that CudaPrinter has the word
        yield from ((number, found[0]) for found in VENDOR_WORDS.finditer(spaced))


def is_about_bits(parent, literal):
    """As in `x >> 32`, `2**31` and `dtype.bits < 32`."""
    if isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.LShift | ast.RShift | ast.Pow):
        return literal is parent.right
    siblings = (child for child in ast.iter_child_nodes(parent) if child is not literal)
    return any(isinstance(sibling, ast.Attribute) and sibling.attr == "bits" for sibling in siblings)


def assigned_name(node, parents):
    """The name that the enclosing statement gives to the value which holds this node, or "" if there is none."""
    path = [node]
    while not isinstance(path[-1], ast.stmt):
        path.append(parents[path[-1]])
    match path[::-1]:
        case [ast.Assign([ast.Tuple(names)]), ast.Tuple(values), value, *_] if len(names) == len(values):
            return ast.unparse(names[values.index(value)]) if value in values else ""
        case [ast.Assign([name]) | ast.AnnAssign(name), *_]:
            return ast.unparse(name)
    return ""


def warp_sizes_in_python(text, cleared):
    """Every literal 31 or 32 counts as a warp size, unless it is about bits or is named as something else."""
    tree = ast.parse(text)
    parents = {child: parent for parent in ast.walk(tree) for child in ast.iter_child_nodes(parent)}
    for node, parent in parents.items():
        match node, parent:
            case ast.Constant(str(string)), _ if not isinstance(parent, ast.Expr):
                is_suspect = bool(WARP_SIZE_IN_C.search(string))
            case ast.Constant(31 | 32), _:
                is_suspect = not is_about_bits(parent, node)
            case ast.Constant(5), ast.BinOp(op=ast.LShift() | ast.RShift()):
                is_suspect = node is parent.right
            case _:
                continue
        if is_suspect:
            name = assigned_name(node, parents)
            if name not in cleared and not OTHER_UNITS.search(name) and not re.fullmatch(r"(u?int|float)32", name):
                yield node.lineno


def offences(name, text):
    """Each line of a core file that breaks a rule, with the rule."""
    lines = dict(enumerate(text.splitlines(), 1))
    found = [(number, word) for number, word in vendor_words(text) if word not in ALLOWED_WORDS.get(name, ())]
    warp_sizes = [number for number, line in lines.items() if WARP_SIZE_IN_PROSE.search(line)]
    if name.endswith(".py"):
        warp_sizes += warp_sizes_in_python(text, NOT_WARP_SIZES.get(name, ()))
    else:
        warp_sizes += (number for number, line in lines.items() if WARP_SIZE_IN_C.search(line.partition("//")[0]))
    found += ((number, "a warp size?") for number in warp_sizes)
    return [f"{name}:{number}: {what}: {lines[number].strip()}" for number, what in sorted(set(found))]


def sources(*suffixes):
    paths = sorted(path for path in PACKAGE.rglob("*") if path.suffix in suffixes)
    return {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in paths}


def test_the_core_names_no_vendor_architecture_or_warp_size():
    """Ask `Target` for a capability or for `warp_size`. Give any other 32 a name, and if needed list it above."""
    core = {name: text for name, text in sources(".py", ".h", ".cpp").items() if not name.startswith(OUTSIDE_THE_CORE)}
    assert "ir/target.py" in core
    found = [line for name, text in core.items() for line in offences(name, text)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", 'if device.kind == "cuda": pass'),
        ("a.py", "from fusewright.backends.cuda import driver"),
        ("a.py", "printer = CudaPrinter()"),
        ("a.py", "target = cuda_target(arch)"),
        ("a.py", "x = 1  # NVIDIA's limit"),
        ("a.py", '"""Ten times an H100\'s cache."""'),
        ("a.py", '"""Clusters came with sm_90."""'),
        ("a.py", 'name = f"sm_{target.arch}"'),
        ("a.py", "has_tma = target.arch >= 90"),
        ("a.py", "is_wide = name == 'gfx942'"),
        ("a.py", "text = 'wgmma.fence.sync.aligned;'"),
        ("a.py", "_W = 32"),
        ("a.py", "_ROW_BYTES, _WIDTH = 128, 32"),
        ("a.py", "warps = threads // 32"),
        ("a.py", "def index(thread): return thread & 31"),
        ("a.py", "def index(thread): return thread >> 5"),
        ("a.py", "def tile(width=32): pass"),
        ("a.py", "stage.split(axis, 32)"),
        ("a.py", 'line = f"{thread} % 32"'),
        ("a.py", "x = 1  # one for each of the 32 lanes"),
        ("a.py", '"""A warp has 32."""'),
        ("a.h", "const unsigned lane = threadIdx.x % 32;"),
        ("a.h", "for (int other = 1; other < 32; other *= 2) {}"),
        ("a.h", "constexpr int W = 32;"),
        ("a.h", "#ifdef __CUDA_ARCH__"),
        ("a.h", 'asm volatile("fence.proxy.async;");'),
    ],
)
def test_a_planted_offence_is_found(name, text):
    assert offences(name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", "warps = threads // target.warp_size  # an SM's TMA, PDL and MMA serve each warpgroup"),
        ("a.py", "high, limit, is_narrow = x >> 32, 2**31 - 1, dtype.bits < 32"),
        ("a.py", "_SECTOR_BYTES, _STAGES = 32, 4"),
        ("a.py", '"""The chip keeps 32-bit indices and float32 sums for the masked lanes."""'),
        ("a.h", "return (u64)b << 32 | a >> 31;"),
    ],
)
def test_other_uses_of_such_words_and_numbers_pass(name, text):
    assert not offences(name, text)


def import_graph(files):
    """The modules that each module imports anywhere: at its top, in a function, or for type checking."""
    modules = {f"fusewright.{name[:-3].replace('/', '.')}".removesuffix(".__init__"): name for name in files}
    graph = {module: set() for module in modules}
    for module, name in modules.items():
        for node in ast.walk(ast.parse(files[name])):
            if isinstance(node, ast.Import):
                graph[module].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                package = ["fusewright", *name.split("/")][: -node.level] if node.level else []
                source = ".".join(filter(None, [*package, node.module]))
                members = (f"{source}.{alias.name}" for alias in node.names)
                graph[module].update(member if member in modules else source for member in members)
    return {module: imported & (modules.keys() - {module}) for module, imported in graph.items()}


def circle(graph):
    """The modules on one circle of imports, or none."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_modules_import_each_other_in_a_circle():
    graph = import_graph(sources(".py"))
    assert "fusewright.ir.target" in graph["fusewright.backends.interface"]
    assert not circle(graph), " imports ".join(circle(graph))


@pytest.mark.parametrize(
    "closing",
    [
        "import fusewright.p.a",
        "from fusewright.p import a",
        "from fusewright.p import name_from_a",
        "from .a import name",
        "def late():\n    from fusewright.p.a import name",
        "if TYPE_CHECKING:\n    from fusewright.p.a import Name",
    ],
)
def test_a_planted_circle_is_found(closing):
    files = {"p/__init__.py": "from fusewright.p.a import name_from_a", "p/a.py": "from fusewright.p import b"}
    assert not circle(import_graph(files | {"p/b.py": "import os"}))
    assert {"fusewright.p.a", "fusewright.p.b"} <= set(circle(import_graph(files | {"p/b.py": closing})))
