"""Runs a partitioned graph: its host code, its regions, CUDA graphs and the wrappers around a call."""
