import itertools

import pytest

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
