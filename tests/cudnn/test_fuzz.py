"""Random chains of cuDNN nodes against PyTorch, and random nonsense against the checks."""

import contextlib
import json
import math
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright import cudnn
from tests.cudnn.support import TRAINING, A, T, back, declare, moved, new_graph, poisoned, randn, workspace

LENGTHS = [1, 2, 3, 4, 5, 8, 12, 16, 33]
UNARY = {
    "neg": torch.neg,
    "abs": torch.abs,
    "tanh": torch.tanh,
    "relu": F.relu,
    "gelu": F.gelu,
    "sin": torch.sin,
    "swish": F.silu,
}
BINARY = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "max": torch.maximum,
    "add_square": lambda a, b: a + b * b,
}


class Chain:
    """Each step takes a tensor of four axes with its value in float64, and gives the next such pair."""

    def __init__(self, graph, rng):
        self.g, self.rng, self.pack, self.seen = graph, rng, {}, []

    def new(self, *dim, spread=1.0):
        """With any order of axes, and perhaps gaps and an odd start."""
        order, gap = self.rng.sample(range(4), 4), self.rng.choice([0, 0, 1, 8])
        whole = randn(*(dim[axis] + gap for axis in order)).mul(spread).to(self.rng.choice([torch.float32, torch.half]))
        x = whole.permute(sorted(range(4), key=order.__getitem__))[tuple(slice(gap, None) for _ in dim)]
        item = declare(self.g, x)
        self.pack[item] = x
        return item, x.double()

    def length(self):
        return self.rng.choice(LENGTHS)

    def unary(self, item, x):
        name = self.rng.choice(list(UNARY))
        return getattr(self.g, name)(item), UNARY[name](x)

    def binary(self, item, x):
        name, alike = self.rng.choice(list(BINARY)), [pair for pair in self.seen if pair[1].shape == x.shape]
        thin = (self.rng.choice([1, n]) for n in x.shape)
        other, y = self.rng.choice(alike) if self.rng.random() < 0.4 else self.new(*thin)
        return getattr(self.g, name)(item, other), BINARY[name](x, y)

    def reduce(self, item, x):
        axes, mode = self.rng.sample(range(4), self.rng.randint(1, 2)), self.rng.choice(["AVG", "MAX"])
        y = (x.mean if mode == "AVG" else x.amax)(axes, keepdim=True)
        return self.g.reduction(item, cudnn.reduction_mode[mode]).set_dim(y.shape), y

    def view(self, item, x):
        item, order = self.g.identity(item), self.rng.sample(range(4), 4)
        cuts = [slice(self.rng.randrange(n), None, self.rng.choice([1, 1, 2])) for n in x.shape]
        dim = [x.shape[axis] for axis in order]
        return self.rng.choice([
            lambda: (self.g.transpose(item, order), x.permute(order)),
            lambda: (self.g.slice(item, cuts), x[tuple(cuts)]),
            lambda: (self.g.reshape(item, reshape_mode=cudnn.reshape_mode.LOGICAL).set_dim(dim), x.reshape(dim)),
        ])()  # fmt: skip

    def join(self, item, x):
        axis = self.rng.randrange(4)
        other, y = self.new(*(self.length() if at == axis else n for at, n in enumerate(x.shape)))
        return self.g.concatenate([other, item], axis), torch.cat([y, x], axis)

    def matmul(self, item, x):
        other, y = self.new(self.rng.choice([1, len(x)]), 1, x.shape[3], self.length(), spread=x.shape[3] ** -0.5)
        return self.g.matmul(item, other), x @ y

    def conv(self, item, x):
        taps, stride = self.rng.choice([1, 3]), [self.rng.choice([1, 2]), 1]
        other, w = self.new(self.length(), x.shape[1], taps, taps, spread=x.shape[1] ** -0.5 / taps)
        return self.g.conv_fprop(item, other, [taps // 2] * 2, stride, [1, 1]), F.conv2d(x, w, None, stride, taps // 2)

    def norm(self, item, x):
        name, dim = self.rng.choice(["layernorm", "rmsnorm", "instancenorm", "batchnorm"]), [1, x.shape[1], 1, 1]
        axes = {"instancenorm": (2, 3), "batchnorm": (0, 2, 3)}.get(name, (3,))
        scale, s = self.new(*(dim if len(axes) > 1 else [1, 1, 1, x.shape[3]]))
        eps, centred = (
            self.g.tensor_scalar(0.5, cudnn.scalar_type.RUNTIME_PARAM),
            x if name == "rmsnorm" else x - x.mean(axes, keepdim=True),
        )
        arguments = (
            (item, scale, scale, None, None, eps, None) if name == "batchnorm" else (TRAINING, item, scale, scale, eps)
        )
        return getattr(self.g, name)(*arguments)[0], centred * (
            centred.square().mean(axes, keepdim=True) + 0.5
        ).rsqrt() * s + s

    def softmax(self, item, x):
        return self.g.softmax(item)[0], x.softmax(3)

    def pool(self, item, x):
        return self.g.resample(item, cudnn.resample_mode.MAXPOOL, [3, 2], [2, 1], [1, 1], [1, 1])[0], F.max_pool2d(
            x, [3, 2], [2, 1], 1
        )

    def attend(self, item, x):
        other, kv = self.new(*x.shape[:2], self.length(), x.shape[3])
        causal = self.rng.random() < 0.5
        found = self.g.sdpa(item, other, other, True, 0.1, use_causal_mask=causal)[0]
        return found, F.scaled_dot_product_attention(x, kv, kv, is_causal=causal, scale=0.1)

    STEPS = (unary, unary, binary, binary, reduce, view, view, join, matmul, conv, norm, norm, softmax, pool, attend)


def run_chain(device, seed):
    rng, graph = random.Random(seed), new_graph(device)
    torch.manual_seed(seed)
    chain = Chain(graph, rng)
    chain.seen.append(chain.new(rng.randint(1, 3), *(chain.length() for _ in range(3))))
    for _ in range(rng.randint(2, 7)):
        chain.seen.append(rng.choice(Chain.STEPS)(chain, *chain.seen[-1]))
    outputs = {
        item.set_output(True): x for item, x in chain.seen[1:] if rng.random() < 0.2 or item is chain.seen[-1][0]
    }
    graph.build()
    graph.create_execution_plan(graph.get_engine_count() - 1, {cudnn.knob_type.KERNEL_CFG: rng.choice([0, 0, 1, 2, 9])})
    graph.build_plans()
    pack = {item: moved(x, device) for item, x in (chain.pack | {item: poisoned(item) for item in outputs}).items()}
    graph.execute(pack, workspace(graph, device))
    kinds = [node.get_kind() for node in graph.get_nodes()]
    largest = max(x.abs().max().item() for _, x in chain.seen)
    for item, want in outputs.items():
        torch.testing.assert_close(
            back(pack[item]).double(),
            want,
            rtol=0,
            atol=1e-4 * largest,
            msg=lambda text: f"seed {seed}, {kinds}: {text}",
        )


@pytest.mark.parametrize("part", range(4))
@pytest.mark.sampled(3)
def test_random_chains(device, part, request):
    first, count = request.config.getoption("fuzz_seed") * 10**6, request.config.getoption("examples")
    for seed in range(first + part + 10**5 * (device == "cpu"), first + 10**5 * (device == "cpu") + count, 4):
        run_chain(device, seed)


def nonsense(rng, tensors):
    numbers = [0, 1, 2, -1, 3, 2**62, 10**30, 0.5, math.nan, math.inf]
    enums = [
        rng.choice(list(getattr(cudnn, name)))
        for name in ("data_type", "reduction_mode", "resample_mode", "norm_forward_phase")
    ]
    lists = [
        [rng.choice(numbers[:6]) for _ in range(rng.randrange(4))],
        tensors[:2],
        [slice(1, 3)],
        (0.5, *tensors[:2]),
    ]
    return rng.choice([*numbers, *enums, *lists, None, True, "text", lambda g, s: s])


#: One node for each way of checking arguments.
CHECKED = [name for name, kind in cudnn.nodes.KINDS.items() if kind.suffixes != ("::OUT_0",) and "flash" not in name]


@pytest.mark.parametrize("name", [*CHECKED, "relu", "pow", "gen_index", "swish_backward", "binary_select"])
@pytest.mark.sampled(3)
def test_nonsense_is_planned_or_refused(name, request):
    """Any other exception would be a crash."""
    kind, accepted = cudnn.nodes.KINDS[name], 0
    for seed in range(request.config.getoption("examples") * 4):
        rng, graph = random.Random(f"{request.config.getoption('fuzz_seed')} {name} {seed}"), new_graph("emulator")
        dims = [
            [rng.choice([0, 1, 1, 2, 4, 4, 4, 32]) for _ in range(rng.choice([0, 1, 2, 3, 4, 4, 4, 4]))]
            for _ in range(3)
        ]
        tensors = [
            graph.tensor(dim, [rng.choice([step, step, step, 0, -1]) for step in torch.empty(dim).stride()])
            for dim in (*dims, [1] * 4)
        ]
        rng.choice(tensors).set_data_type(rng.choice(list(T)))
        given = {}
        for key, parameter in kind.signatures[-1].parameters.items():
            if (
                parameter.default is parameter.empty
                or parameter.default == []
                or key == "generate_stats"
                or rng.random() < 0.1
            ):
                for _ in range(40):  # until it has a fitting type
                    given[key] = (
                        rng.choice(tensors[: rng.randint(1, 4)]) if rng.random() < 0.5 else nonsense(rng, tensors)
                    )
                    with contextlib.suppress(Exception):
                        cudnn.registry._converted(given[key], kind.hints.get(key), graph._position)
                        break
        with contextlib.suppress(fw.FusewrightError):
            found = getattr(graph, name)(**{key: x for key, x in given.items() if key in kind.hints})
            accepted += 1
            output = (found[0] if isinstance(found, list) else found).set_output(True)
            output.set_dim(rng.choice(dims)) if rng.random() < 0.4 else output.set_data_type(rng.choice(list(T)))
            graph.build()
            graph.create_execution_plans(A)
            graph.check_support()
    assert accepted


def test_a_damaged_document_is_refused_or_is_a_graph(request):
    text, refused = (Path(__file__).parents[1] / "data").joinpath("cudnn-graph-1.json").read_text(), 0
    values = [
        None,
        -1,
        0,
        3,
        10**30,
        1.5,
        "x",
        [],
        [[]],
        {},
        True,
        {"tensor": 2},
        {"enum": "enum.Enum"},
        {"scores": [1]},
    ]
    for seed in range(request.config.getoption("examples") * 20):
        rng, content = random.Random(seed), json.loads(text) | {"plan": None}
        inside = content[rng.choice(["nodes", "tensors", "data_types"])]
        while True:
            key = rng.choice(list(inside) if isinstance(inside, dict) else range(len(inside)))
            if not inside[key] or not isinstance(inside[key], dict | list) or rng.random() < 0.1:
                break
            inside = inside[key]
        inside[key], graph = rng.choice(values), new_graph()
        try:
            graph.deserialize(json.dumps(content))
            graph.validate()
        except fw.FusewrightError:
            refused += 1
    assert refused
