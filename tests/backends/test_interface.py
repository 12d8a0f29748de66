"""The run-time interface of the back ends: what loading one imports, its targets, and which saved binaries it runs."""

import dataclasses

import pytest

import fusewright as fw
from fusewright.backends.cuda.targets import cuda_target
from fusewright.backends.interface import backend, named_targets
from fusewright.ir.target import CPU
from fusewright.runtime.memory import EMULATOR, HOST, find_device
from tests.support import emulating, normal, output_of, plan

IMPORTS = """
import sys
from fusewright.backends.interface import backend
def loaded(*packages):
    return [name for name in sys.modules if name.startswith(tuple(f"fusewright.{package}" for package in packages))]
compiler = ("kernel", "codegen", "schedule", "templates")
before = loaded(*compiler, "backends.cuda", "backends.emulator")
for name in ("cpu", "cuda", "emulator"):
    backend(name)
print(before, loaded(*compiler))
"""


def test_a_back_end_is_imported_on_demand_and_brings_none_of_the_compiler():
    """import-linter cannot see this, since the registry imports by name."""
    assert output_of("-c", IMPORTS) == "[] []\n"


def test_a_gpu_s_named_target_can_be_made_again_from_its_numbers():
    gpus = {name: target for name, target in named_targets().items() if target.is_gpu}
    assert {"sm_80", "sm_90"} <= gpus.keys()
    for name, target in gpus.items():
        owner = backend(target.kind)
        assert owner.target_name(target) == name
        assert owner.make_target(target.arch, target.sm_count, target.shared_bytes) == target
    assert named_targets()[backend("cpu").target_name(CPU)] == CPU


@pytest.mark.parametrize("numbers", [(75, 40, 65536), (90, 0, 65536), (90, 132, 1024), (10**9, 132, 65536)])
def test_numbers_that_describe_no_gpu_are_refused(numbers):
    with pytest.raises(ValueError, match="no GPU"):
        backend("cuda").make_target(*numbers)


def test_only_known_names_are_back_ends_or_devices():
    with pytest.raises(ValueError, match="no back end"):
        backend("interface")
    for name in ("emulator", "cpu:1", "cuda:", "tpu"):
        with pytest.raises(fw.ArgumentError, match="use 'cpu', 'cuda' or 'cuda:N'"):
            find_device(name)


def test_a_binary_needs_its_architecture_and_enough_shared_memory():
    own = cuda_target(90, 132, 200_000)
    changes = [
        ({"sm_count": 4, "shared_bytes": 100_000}, True),
        ({"shared_bytes": 200_001}, False),
        ({"arch": 80}, False),
        ({"warp_size": 64}, False),
        ({"kind": "another back end"}, False),
    ]
    with emulating(own):
        for change, runs in changes:
            assert EMULATOR.backend.can_run(0, "sm_90", dataclasses.replace(own, **change), []) == runs, change
    assert not HOST.backend.can_run(0, "sm_90", own, [])


def test_the_emulator_plans_for_the_target_that_a_test_chooses():
    with emulating(cuda_target(80, 3)):
        target = plan("emulator", lambda x: x + 1, normal(4))._target
    assert (target.arch, target.sm_count, EMULATOR.target.arch) == (80, 3, 90)
