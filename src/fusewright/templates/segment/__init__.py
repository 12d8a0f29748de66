"""Segmented reductions: each result combines a run of consecutive rows."""
