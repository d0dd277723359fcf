"""NVML, the NVIDIA driver's files and tools, and the host's kernel interfaces."""
