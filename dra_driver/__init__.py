"""gpu-dra. Its Python modules are internal: docs/architecture.md lists the public surface."""
