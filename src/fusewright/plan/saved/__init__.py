"""Graphs and plans in files: `encoding` makes them JSON, and `archive` holds that beside binaries and arrays."""
