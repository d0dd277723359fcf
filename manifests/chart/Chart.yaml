apiVersion: v2
name: gpu-dra
description: A Kubernetes DRA driver for NVIDIA GPUs, with per-GPU MIG and GPUs that return by themselves
type: application
version: 0.1.0
appVersion: 0.1.0
# Earlier 1.34 kubelets deadlock on a DRA connection that has been idle.
kubeVersion: ">=1.34.2-0"
