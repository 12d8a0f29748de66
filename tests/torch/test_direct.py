"""Inference without AOTAutograd's wrappers: whatever happens to the weights between calls, the results are eager's."""

import copy
import cProfile
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

import fusewright as fw
from fusewright.torch.runtime import captured_graph, direct, matching, native
from tests.torch.support import trained

pytestmark = pytest.mark.usefixtures("fresh_torch")
WIDTH = 16


class Scaled(torch.Tensor):
    """A weight as a quantising library makes them. `unused` and `shift` stand for optional zero points."""

    def __new__(cls, values, *_):
        return cls._make_wrapper_subclass(cls, values.shape, dtype=torch.float32, device=values.device)

    def __init__(self, values, unused, shift, factors):
        self.values, self.unused, self.shift, self.factors = values, unused, shift, factors

    def __tensor_flatten__(self):
        return ["values", "unused"] + ([] if self.shift is None else ["shift"]), (
            self.factors,
            hasattr(self, "negated"),
        )

    @classmethod
    def __tensor_unflatten__(cls, inner, metadata, *_):
        x = cls(inner["values"], inner["unused"], inner.get("shift"), metadata[0])
        if metadata[1]:
            x.negated = True
        return x

    def __repr__(self):
        return "Scaled"

    def plain(self):
        values = self.values.plain() if isinstance(self.values, Scaled) else self.values.float()
        values = values * self.factors[0] * (-1 if hasattr(self, "negated") else 1)
        return values if self.shift is None else values + self.shift

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            names, metadata = args[0].__tensor_flatten__()
            return cls.__tensor_unflatten__({name: op(getattr(args[0], name)) for name in names}, metadata)
        return op(*pytree.tree_map_only(Scaled, Scaled.plain, args), **kwargs or {})


def integers(device):
    return torch.randint(-9, 9, (WIDTH, WIDTH), dtype=torch.int8, device=device)


def scaled(device):
    inner = Scaled(integers(device), torch.zeros(3, device=device), None, [0.125])
    return nn.Parameter(Scaled(inner, torch.zeros(2, device=device), None, [0.5]), requires_grad=False)


class Decoder(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.plain, self.weight = trained(nn.Linear(WIDTH, WIDTH, device=device)), scaled(device)

    def forward(self, x, cache):
        cache["rows"].index_copy_(0, cache["length"] % 4, F.linear(self.plain(x), self.weight).tanh().float())
        cache["length"].add_(1)
        return cache["rows"].sum(0) + x


def new_cache(device):
    return {"rows": torch.randn(4, WIDTH, device=device), "length": torch.zeros(1, dtype=torch.int64, device=device)}


def graphed(function, **settings):
    options = {"cuda_graphs": True, "library_calls": False}
    return torch.compile(function, backend="fusewright", options=options, fullgraph=True, **settings)


@torch.no_grad()
def follows(ours, model, cache, steps=4):
    """So many steps reach a replay."""
    for x in torch.randn(steps, 1, WIDTH, device=cache["rows"].device):
        twin, version = copy.deepcopy(cache), cache["rows"]._version
        torch.testing.assert_close((ours(model, x, cache), cache), (model(x, twin), twin))
        assert cache["rows"]._version > version


def step(model, x, cache):
    return model(x, cache)


def set_data(x, new):
    x.data = new


def like(x):
    return torch.randn_like(x)


CHANGES = {
    "data": lambda m, _: set_data(m.plain.weight, like(m.plain.weight)),
    "data at the same address": lambda m, _: set_data(m.plain.weight, m.plain.weight.data.t()),
    "set_": lambda m, _: m.plain.bias.set_(like(m.plain.bias)),
    "a new storage": lambda m, _: m.plain.bias.untyped_storage().resize_(4096),
    "a new parameter": lambda m, _: setattr(m.plain, "weight", nn.Parameter(like(m.plain.weight))),
    "load_state_dict": lambda m, _: m.plain.load_state_dict(pytree.tree_map(like, m.plain.state_dict())),
    "assign": lambda m, _: m.load_state_dict(Decoder(m.weight.device).state_dict(), assign=True),
    "to": lambda m, _: m.plain.to(torch.bfloat16).to(torch.float32),
    "swap_tensors": lambda m, c: torch.utils.swap_tensors(m.weight.values.values, integers(m.weight.device)),
    "an inner tensor": lambda m, _: setattr(m.weight.values, "values", integers(m.weight.device)),
    "an inner subclass": lambda m, _: setattr(m.weight, "values", scaled(m.weight.device).values),
    "an inner tensor's data": lambda m, _: set_data(m.weight.values.values, m.weight.values.values.t()),
    "a new cache": lambda m, c: c.update(new_cache(m.weight.device)),
}
#: Changes to a subclass that need another graph.
RETRACED = {
    "an attribute": lambda x: setattr(x, "factors", [2.0]),
    "an attribute in place": lambda x: x.values.factors.insert(0, 0.25),
    "a new attribute": lambda x: setattr(x, "negated", True),
    "an optional tensor": lambda x: setattr(x, "shift", torch.randn(WIDTH, device=x.device)),
}


@pytest.fixture
def direct_calls(monkeypatch):
    found, of = [], direct.DirectCall.of
    monkeypatch.setattr(direct.DirectCall, "of", lambda *args: found.append(None) or of(*args))
    return found


def test_weights_and_caches_may_change_between_calls(hardware, direct_calls, replays):
    ours = graphed(step)
    for change in CHANGES.values():
        model, cache = Decoder(hardware), new_cache(hardware)
        follows(ours, model, cache)
        with torch.no_grad():
            change(model, cache)
        follows(ours, model, cache)
    assert direct_calls and len(replays) >= 4 * len(CHANGES)
    assert all(len(graph._static_inputs) <= 1 for graph in replays)  # x is copied in, and never a weight


def test_weights_and_caches_may_change_under_a_launch_table(hardware, tables):
    ours = torch.compile(step, backend="fusewright", options={"library_calls": False}, fullgraph=True)
    for change in CHANGES.values():
        model, cache = Decoder(hardware), new_cache(hardware)
        follows(ours, model, cache, 2)
        with torch.no_grad():
            change(model, cache)
        follows(ours, model, cache, 2)
    assert len(tables) >= 3 * len(CHANGES)


def test_a_subclass_is_traced_again_when_its_attributes_change(hardware, direct_calls):
    ours, model, cache = graphed(step), Decoder(hardware), new_cache(hardware)
    follows(ours, model, cache)
    for count, change in enumerate(RETRACED.values(), 2):
        change(model.weight)
        follows(ours, model, cache)
        assert len(direct_calls) == count


def test_a_warm_call_does_not_flatten_its_subclasses():
    ours, model, cache, x = graphed(step), Decoder("cpu"), new_cache("cpu"), torch.randn(1, WIDTH)
    follows(ours, model, cache)
    with torch.no_grad(), cProfile.Profile() as profile:
        ours(model, x, cache)
    names = {getattr(entry.code, "co_name", None) for entry in profile.getstats()}
    assert "unwrap" in names and "__tensor_flatten__" not in names


FACTORS = [1.0]


class FromGlobal(Scaled):
    def __tensor_flatten__(self):
        return ["values", "unused"], (list(FACTORS), False)

    def plain(self):
        return self.values.float() * FACTORS[0]


class FromMethod(FromGlobal):
    def __tensor_flatten__(self):
        return self.flatten_parts()

    flatten_parts = FromGlobal.__tensor_flatten__


@pytest.mark.parametrize("kind", [FromGlobal, FromMethod])
def test_a_subclass_that_reads_more_than_its_attributes_keeps_dynamos_guards(kind, direct_calls):
    ours, weight = graphed(lambda x, weight: x * weight), kind(integers("cpu"), torch.zeros(1), None, [1.0])
    for FACTORS[0] in (1.0, 1.0, 3.0):
        x = torch.randn(WIDTH)
        torch.testing.assert_close(ours(x, weight), x * weight.values * FACTORS[0])
    assert len(direct_calls) == 2


def test_a_model_that_is_dropped_is_freed(hardware):
    ours, model, cache = graphed(step), Decoder(hardware), new_cache(hardware)
    follows(ours, model, cache)
    tensors = (model.plain.weight, model.weight.values.values, cache["rows"])
    storages = [weakref.ref(x.untyped_storage()) for x in tensors]
    del model, cache, tensors
    gc.collect()
    assert not any(storage() for storage in storages)
    follows(ours, Decoder(hardware), new_cache(hardware))


def test_an_input_that_moves_into_a_written_one_is_noticed(hardware, fresh_torch, replays):
    ours, model, cache = graphed(step), Decoder(hardware), new_cache(hardware)
    follows(ours, model, cache)
    for row in range(4):
        twin = copy.deepcopy(cache)
        with torch.no_grad():
            got, want = ours(model, cache["rows"][row, None], cache), model(twin["rows"][row, None], twin)
        torch.testing.assert_close((got, cache), (want, twin))
    assert "shares memory" in fresh_torch.pop()[1]


def test_a_write_still_invalidates_what_autograd_saved(hardware, direct_calls):
    ours, x = graphed(lambda x: x.mul_(2).sum()), torch.randn(5, device=hardware)
    for _ in range(4):
        loss = (torch.randn_like(x, requires_grad=True) * x).sum()
        ours(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert direct_calls


def test_a_dynamic_output_is_dynamic_in_the_next_graph(hardware, direct_calls):
    first, second = graphed(lambda x: torch.cat([x, x]), dynamic=True), graphed(lambda x: x.sin())
    for length in (3, 5, 5, 5, 8):
        x = torch.randn(length, device=hardware)
        torch.testing.assert_close(second(first(x)), torch.cat([x, x]).sin())
    assert len(direct_calls) == 2


def test_autocast_casts_only_once(hardware, direct_calls):
    def function(x, w):
        with torch.autocast(hardware, enabled=False):
            exact = x @ w
        return exact, x @ w

    ours, (x, w) = graphed(function), torch.randn(2, 8, 8, device=hardware)
    with torch.autocast(hardware, torch.bfloat16):
        for _ in range(3):
            torch.testing.assert_close(ours(x, w), function(x, w))
    assert direct_calls


def test_a_copied_input_may_move_anywhere_but_into_a_written_one():
    memory, weight = torch.zeros(40), torch.zeros(3)
    written = [memory[8:16], memory[20:32:4], memory[21:23]]
    inputs = captured_graph.Inputs([weight, 7, torch.zeros(4), *written], [3, 4, 5], [2])
    apart = [start for start in range(37) if inputs.match([weight, 7, memory[start : start + 4], *written])]
    assert apart == [*range(5), 16, *range(29, 37)]
    assert not inputs.match([weight, 7, torch.zeros(5), *written])
    assert not inputs.match([weight.clone(), 7, torch.zeros(4), *written])


@pytest.mark.parametrize("has_compiler", [True, False])
def test_any_change_to_any_tensor_is_noticed(has_compiler, hardware, monkeypatch):
    assert native.library()
    if not has_compiler:
        monkeypatch.setattr(native, "library", lambda: None)
    args = [3, *(torch.zeros([2] * (2 + at % 6), device=hardware) for at in range(20))]
    args.append(args[1])
    match = matching.same_memory(args, range(1, len(args)))
    assert match(args) and match([4, *(x.detach() for x in args[1:])])
    for at, x in list(enumerate(args))[1:]:
        for other in (x.clone(), x.mT, x[:1], x[None], x.view(torch.int32), nn.Parameter(x), None):
            assert not match([*args[:at], other, *args[at + 1 :]])


@pytest.mark.parametrize("change", [lambda w: w[:5].clone(), lambda w: w.double()])
def test_a_parameter_with_another_shape_or_dtype_is_right_or_refused(hardware, change, fresh_torch):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(8, 4, device=hardware))

        def forward(self, x):
            return (self.weight * x).sum(0) / len(self.weight)

    model, x = Scaled(), torch.randn(4, device=hardware)
    compiled = torch.compile(model, backend="fusewright")
    for _ in range(3):
        compiled(x)
    model.weight.data = change(model.weight.data)
    try:
        got = compiled(x)
    except fw.ArgumentError as refusal:
        assert torch.__version__ < (2, 13) and "torch.compiler.reset()" in str(refusal)
        torch.compiler.reset()
        got = compiled(x)
    torch.testing.assert_close(got, model(x))
