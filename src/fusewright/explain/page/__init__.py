"""Plans as one HTML file, which needs nothing else to be read."""

from fusewright.explain.page.document import of_graphs, of_plan, write

__all__ = ["of_graphs", "of_plan", "write"]
