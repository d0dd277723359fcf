# Beside a GPU Operator that runs the NVIDIA driver in a container, with its device plugin and MIG manager off.
nvidiaDriverRoot: /run/nvidia/driver

config:
  health:
    pause-dcgm: true
