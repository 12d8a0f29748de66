"""A release of PyTorch may lack a private name. That must stop only the back end, and with a clear error."""

import subprocess
import sys

import pytest
import torch

import fusewright as fw

#: The public functions that are written in terms of a private name get it back once fusewright has looked for it.
WITHOUT_NAMES = """
import sys
import torch._dynamo
from torch._functorch._aot_autograd import runtime_wrappers
from torch.autograd import forward_ad

device = sys.argv[1]
x = torch.randn(5, 7, device=device)
del runtime_wrappers._AnalyzeCustomOpInputOutputMode
names = [(torch._C._dynamo.guards, name) for name in ("_empty_strided_cpu", "_empty_strided_cuda", "TensorGuards")]
names += [(torch._C, name) for name in ("_increment_version", "_cuda_getCurrentRawStream", "_cuda_getDevice")]
names += [(forward_ad, "_current_level")]
taken = [(owner, name, vars(owner).pop(name)) for owner, name in names if hasattr(owner, name)]

import fusewright as fw

import fusewright.runtime.adapters.torch

for owner, name, value in taken:
    if name in ("_increment_version", "_cuda_getDevice", "_current_level"):
        setattr(owner, name, value)


@fw.jit
def update(x, y):
    x += y
    return x * 2


for _ in range(3):
    y, before, version = torch.randn_like(x), x.clone(), x._version
    torch.testing.assert_close(update(x, y), (before + y) * 2)
    assert x._version > version
w = torch.randn_like(x, requires_grad=True)
fw.jit(lambda x, w: x * w)(x, w).sum().backward()
torch.testing.assert_close(w.grad, x)
with forward_ad.dual_level():
    try:
        update(x, forward_ad.make_dual(y, y))
    except fw.ArgumentError:
        print("refused a tangent")

for owner, name, value in taken:
    setattr(owner, name, value)
assert "fusewright" in torch.compiler.list_backends()
torch.testing.assert_close(torch.compile(lambda x: x.sin(), backend="eager")(x), x.sin())
for use in (lambda: torch.compile(torch.sin, backend="fusewright")(x), lambda: fw.torch.explain(torch.sin, x)):
    try:
        use()
    except fw.ToolchainError as error:
        print(error)
"""


def test_only_the_back_end_needs_private_names(hardware):
    done = subprocess.run([sys.executable, "-c", WITHOUT_NAMES, hardware], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    refusal, *errors = done.stdout.splitlines()
    assert refusal == "refused a tangent" and len(errors) == 2
    assert all("_AnalyzeCustomOpInputOutputMode" in error and torch.__version__ in error for error in errors)


@pytest.mark.parametrize(
    "path",
    [
        "torch._C._DisableAutocast",
        "torch._functorch.partitioners.min_cut_rematerialization_partition",
    ],
)
def test_a_name_that_is_first_needed_while_compiling(path, monkeypatch, fresh_torch):
    backend = fw.torch.backend
    monkeypatch.delattr(path)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
        torch.compile(lambda x: x.sin(), backend=backend)(torch.randn(3, requires_grad=True))
    error = caught.value.inner_exception
    assert isinstance(error, fw.ToolchainError) and path.rpartition(".")[2] in str(error)
