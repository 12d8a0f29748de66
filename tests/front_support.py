"""What the tests of the cuDNN and CUTLASS front ends share."""

import pytest

from fusewright.backends.cpu import compiler


def seeds(request, each):
    """So many for each of the run's examples."""
    first = request.config.getoption("fuzz_seed") * 10**7
    return range(first, first + request.config.getoption("examples") * each)


@pytest.fixture
def compiled_if_thorough(monkeypatch, thorough):
    """Otherwise everything is planned, and then interpreted, which spares a second for each new kernel."""
    if not thorough:
        monkeypatch.setattr(compiler, "compiler", lambda: None)
