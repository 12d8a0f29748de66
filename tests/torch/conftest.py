import contextlib
import itertools
import types

import pytest
import torch

from fusewright.torch import compiled_graph
from fusewright.torch.runtime import captured_graph, graph_cache
from fusewright.torch.runtime.tensor_table import TensorTable


def pytest_terminal_summary(terminalreporter, config):
    """Prints the table of test_architectures.py, whose rows may come from several workers."""
    reports = (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed"))
    rows = [row for report in reports for key, row in report.user_properties if key == "architecture"]
    if not config.getoption("thorough"):
        return

    def setting(row):
        return row["device"], row["library_calls"]

    for (device, library_calls), members in itertools.groupby(sorted(rows, key=setting), setting):
        group, write = sorted(members, key=lambda row: row["name"]), terminalreporter.write_line
        terminalreporter.section(f"{device}, library calls {'on' if library_calls else 'off'}")
        write(f"{'architecture':18} our error  eager's  kernels  graph breaks  left to PyTorch")
        for row in group:
            errors = "{:9.1e} {:8.1e}".format(*row["errors"]) if "errors" in row else f"{'WRONG':>18}"
            write(f"{row['name']:18} {errors} {row['kernels']:8} {row['breaks']:13}  {', '.join(row['left'])}")
        agreeing, whole = sum("errors" in row for row in group), sum(not row["left"] for row in group)
        write(f"Of {len(group)}, {agreeing} agree with eager, and {whole} leave nothing to PyTorch.")


@pytest.fixture
def tables(monkeypatch):
    """The launch table of each native call that ran to its end."""
    found, run = [], TensorTable.run

    def watched(table, slots):
        outcome = run(table, slots)
        if outcome is True:
            found.append(table)
        return outcome

    monkeypatch.setattr(TensorTable, "run", watched)
    return found


class HostStream:
    """Stands in for a GPU's stream. A replay runs the work again on the captured tensors, into the captured outputs."""

    lock = contextlib.nullcontext()

    def capture(self, work, _shares_pool):
        args = list(*work.args)
        storages = {x.untyped_storage(): x.untyped_storage().clone() for x in args if torch.is_tensor(x)}
        outputs = work()
        for storage, old in storages.items():
            storage.copy_(old)

        def replay():
            for static, new in zip(outputs, work.func(list(args)), strict=True):
                if torch.is_tensor(static):
                    static.untyped_storage().copy_(new.untyped_storage())

        return types.SimpleNamespace(replay=replay), outputs


@pytest.fixture
def replays(monkeypatch, request):
    """The captured graph of each replay. If the test's `hardware` is the CPU, it simulates CUDA graphs there."""
    if "hardware" in request.fixturenames and request.getfixturevalue("hardware") == "cpu":
        stream = HostStream()
        monkeypatch.setattr(compiled_graph, "why_not_capturable", lambda _: None)
        monkeypatch.setattr(graph_cache, "current_stream", lambda _: stream)
    found, replay = [], captured_graph.CapturedGraph.replay
    monkeypatch.setattr(captured_graph.CapturedGraph, "replay", lambda *args: found.append(args[0]) or replay(*args))
    return found
