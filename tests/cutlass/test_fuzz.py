"""Random epilogues against NumPy in float64, and random Python against the tracer's checks."""

import ast
import random
import re

import numpy as np
import pytest
import scipy.special

import fusewright as fw
from fusewright import cutlass
from tests.front_support import seeds

pytestmark = [pytest.mark.usefixtures("compiled_if_thorough"), pytest.mark.filterwarnings("ignore:.*compiler")]

#: The oracle is Python itself, which runs the source with these functions.
FUNCTIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, leaky_alpha=0.2: np.where(x > 0, x, x * leaky_alpha),
    "gelu": lambda x: x * scipy.special.ndtr(x),
    "sigmoid": scipy.special.expit,
    "silu": lambda x: x * scipy.special.expit(x),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "tanh": np.tanh,
    "exp": np.exp,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply_add": lambda x, y, z: x * y + z,
    "permute": lambda x, indices: np.transpose(x, indices),
    "reshape": lambda x, new_shape: np.reshape(x, new_shape),
    "sum": lambda x, dim: np.sum(np.array(x, ndmin=3), tuple(np.ravel(dim)), keepdims=True),
    "max": lambda x, dim: np.max(np.array(x, ndmin=3), tuple(np.ravel(dim)), keepdims=True),
}
FOLDS = {"sum": np.add, "max": np.maximum}
#: No form makes an error in its operands much larger.
FORMS = [
    *("({} + {})", "({} - {})", "({} * tanh({}))", "({} / (2 + sigmoid({})))", "-{}", "exp(minimum({}, 1))"),
    *("identity({})", "relu({})", "leaky_relu({})", "leaky_relu({}, leaky_alpha=tanh({}))", "gelu({})", "silu({})"),
    *("hardswish({})", "maximum({}, {})", "minimum({}, {})", "multiply_add(z={}, y={}, x=sigmoid({}))"),
]
NUMBERS = ["0", "1", "3", "0.5", "1e-3", "(1 / 4)", "(100000 * 100000 / 1e10)", "(6000000000 / 3000000000)"]


class Epilogue:
    """Random source, with a value for each parameter."""

    def __init__(self, rng, dtype=None):
        self.rng, self.inputs, self.names = rng, {}, ["accum"]
        self.data = np.random.default_rng(rng.getrandbits(32))
        self.shape = tuple(rng.choice(lengths) for lengths in ([1, 2, 3], [1, 4, 17], [1, 5, 16]))
        self.dtype = dtype or rng.choice([np.float32, np.float32, np.float16, np.float64, np.int8])
        self.A, self.B = self.array((*self.shape[:2], 3), self.dtype), self.array((3, self.shape[2]), self.dtype)
        lines = []
        for name in (f"t{at}" for at in range(rng.randrange(4))):
            lines.append(f"{name} = {self.whole()}")
            self.names.append(name)
        outputs = ["D", *rng.sample(self.names[1:], rng.randrange(len(self.names)))]
        for name in (f"r{at}" for at in range(rng.choice([0, 0, 1, 2]))):
            lines.append(
                f"{name} = {rng.choice(list(FOLDS))}({self.whole()}, dim={rng.sample(range(3), rng.randint(1, 3))})"
            )
            outputs.append(name)
        lines += [f"D = {self.whole()}", f"return {', '.join(rng.sample(outputs, len(outputs)))}"]
        self.source = "\n    ".join([f"def epilogue({', '.join(['accum', *self.inputs])}):", *lines])
        self.outputs = {name: self.array(x.shape, np.float32) for name, x in self.expected(self.source, {}).items()}

    def array(self, shape, dtype):
        return (self.data.normal(size=shape) * (2 if dtype is np.int8 else 1)).astype(dtype)

    def parameter(self):
        name, (batch, m, n) = f"p{len(self.inputs)}", self.shape
        if self.rng.random() < 0.3:
            self.inputs[name] = self.rng.choice([2, -1, 0.25, -1.5])
            return name
        shape, form = self.rng.choice([
            *((shape, "{}") for shape in (self.shape, (m, n), (n,), (m, 1), (batch, 1, 1), (1,))),
            ((n, batch, m), "permute({}, indices=(1, 2, 0))"),
            ((m,), "reshape({}, new_shape=[-1, 1])"),
        ])  # fmt: skip
        self.inputs[name] = self.array(shape, self.rng.choice([np.float32, np.float16, np.int8]))
        return form.format(name)

    def expression(self, depth):
        if depth and self.rng.random() < 0.8:
            form = self.rng.choice(FORMS)
            return form.format(*(self.expression(depth - 1) for _ in range(form.count("{}"))))
        return self.parameter() if self.rng.random() < 0.35 else self.rng.choice(self.rng.choice([self.names, NUMBERS]))

    def whole(self):
        """One of the accumulator's shape."""
        return f"{self.rng.choice(self.names)} {self.rng.choice('+-')} {self.expression(3)}"

    def expected(self, source, held):
        """`held` is what the outputs start with."""
        scope, (function,) = {}, ast.parse(source).body
        exec(source, dict(FUNCTIONS), scope)
        given = {name: np.array(x, np.float64)[()] for name, x in self.inputs.items()}
        given["accum"] = self.A.astype(np.float64) @ self.B
        placed = [given[x.arg] for x in (*function.args.posonlyargs, *function.args.args)]
        found = scope[function.name](*placed, **{x.arg: given[x.arg] for x in function.args.kwonlyargs})
        names = re.findall(r"\w+", ast.unparse(function.body[-1].value))
        want = dict(zip(names, found if isinstance(found, tuple) else [found], strict=True))
        for name, kind in re.findall(r"(\w+) = (sum|max)\(", ast.unparse(function)):
            if name in want.keys() & held.keys():
                want[name] = FOLDS[kind](want[name], held[name])
        return want

    def assert_gives(self, want, source):
        want = {name: np.array(x, np.float32).reshape(self.outputs[name].shape) for name, x in want.items()}
        scale = max(abs(x[np.isfinite(x)]).max(initial=1) for x in want.values())
        for name, x in want.items():
            np.testing.assert_allclose(self.outputs[name], x, rtol=0, atol=2e-5 * scale, err_msg=source)

    def run(self, source):
        """A run changes no input, and if it is refused, no output."""
        outputs = self.outputs
        arrays = [self.A, self.B, *self.inputs.values(), *outputs.values()]
        before, kept = [np.copy(x) for x in arrays], len(arrays)
        try:
            plan = cutlass.Gemm(element=self.dtype, element_C=np.float32, element_D=np.float32)
            examples = {"accum": cutlass.Tensor(element=np.float32, shape=self.shape), **self.inputs, **outputs}
            plan.epilogue_visitor = cutlass.epilogue.trace(source, examples, cc=80)
            plan.run(self.A, self.B, visitor_args=self.inputs | outputs)
            kept -= len(outputs)
        except Exception as error:
            error.add_note(source)
            raise
        finally:
            assert all(map(np.array_equal, arrays[:kept], before))


def test_random_epilogues(request):
    for seed in seeds(request, 1):
        epilogue = Epilogue(random.Random(seed))
        want = epilogue.expected(epilogue.source, epilogue.outputs)
        epilogue.run(epilogue.source)
        epilogue.assert_gives(want, epilogue.source)


_PYTHON = r"""
    + - * / ** // @ % ( ) [ ] { } , : ; = += . # \ ' " ~ < == * *x **x if else not and lambda: yield await
    return def class import pass for in None True ... 1j 1e999 -1 0 7 2.5 4294967296 () [] {} {[]} b'' f'{D}'
    accum D t0 p0 r0 dim=[] dim=None dim=9 x=1 approximate=1 indices=0 new_shape=0 (D:=1) __import__('os') é
"""
WORDS = [
    *_PYTHON.split(),
    *(*FUNCTIONS, "\n", "\n    ", "\t", "\0", "\ud800", "\f", "9" * 400, "9" * 5000, "(" * 300, "-" * 9000),
    *("accum" + " + 1" * 5000, "accum" + ".T" * 600, str([1] * 40), "[" * 150 + "]" * 150),
]


def garbled(rng, source):
    words = re.findall(r"[\w.]+|\s+|.", source)
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.choice([at for at, word in enumerate(words) if word != " "])
        alike = [word for word in (*WORDS, *words) if word[0].isalnum() == words[at][0].isalnum()]
        words[at : at + (rng.random() < 0.8)] = rng.choice([[], [rng.choice(WORDS)], *[[rng.choice(alike)]] * 4])
    return "".join(words)


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning", "ignore::RuntimeWarning")
def test_garbled_epilogues_are_refused_or_mean_what_they_do_in_python(request):
    """In float64, since they may divide by anything."""
    refused = 0
    for seed in seeds(request, 10):
        epilogue = Epilogue(rng := random.Random(seed), np.float64)
        source, held = garbled(rng, epilogue.source), {name: x.copy() for name, x in epilogue.outputs.items()}
        try:
            epilogue.run(source)
        except fw.FusewrightError as error:
            assert len(str(error)) < 2000, source
            refused += 1
            continue
        try:
            want = epilogue.expected(source, held)
        except (ZeroDivisionError, NameError, TypeError):
            continue  # Python cannot divide a number by 0, evaluates defaults, and lets a variable hide a function
        epilogue.assert_gives(want, source)
    assert refused
