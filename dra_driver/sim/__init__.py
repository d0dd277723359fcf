"""Simulated GPUs, beneath pynvml."""
