"""NVML, in a child process: its calls can hang or crash, and an open session blocks a reset."""
