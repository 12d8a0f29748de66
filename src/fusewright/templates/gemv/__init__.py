"""Matmuls of few rows, which run at the speed at which their weights stream from memory."""
