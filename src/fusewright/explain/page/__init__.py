"""Plans as one HTML file, which needs nothing else to be read."""

from fusewright.explain.page.document import LeftOp, of_graphs, of_plan, write

__all__ = ["LeftOp", "of_graphs", "of_plan", "write"]
