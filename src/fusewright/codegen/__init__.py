"""The one C-like printer of kernel IR. Each back end adds its dialect."""
