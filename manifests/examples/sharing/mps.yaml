# Two pods run side by side on one GPU. Each process gets half of the threads and 10 GiB.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: mps
spec:
  devices:
    requests:
    - name: gpu
      exactly:
        deviceClassName: gpu.nvidia.com
    config:
    - requests: [gpu]
      opaque:
        driver: gpu.nvidia.com
        parameters:
          apiVersion: resource.nvidia.com/v1beta1
          kind: GpuConfig
          sharing:
            strategy: MPS
            mpsConfig:
              defaultActiveThreadPercentage: 50
              defaultPinnedDeviceMemoryLimit: 10Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: mps-a
spec:
  resourceClaims:
  - name: gpu
    resourceClaimName: mps
  containers:
  - name: main
    image: busybox
    command: [sh, -c, "env | grep CUDA_; trap exit TERM; sleep 86400 & wait"]
    resources:
      claims:
      - name: gpu
---
apiVersion: v1
kind: Pod
metadata:
  name: mps-b
spec:
  resourceClaims:
  - name: gpu
    resourceClaimName: mps
  containers:
  - name: main
    image: busybox
    command: [sh, -c, "env | grep CUDA_; trap exit TERM; sleep 86400 & wait"]
    resources:
      claims:
      - name: gpu
