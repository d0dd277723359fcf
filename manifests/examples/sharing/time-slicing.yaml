# Two pods take turns on one GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: time-slicing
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
            strategy: TimeSlicing
            timeSlicingConfig:
              interval: Long
---
apiVersion: v1
kind: Pod
metadata:
  name: time-slicing-a
spec:
  resourceClaims:
  - name: gpu
    resourceClaimName: time-slicing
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
  name: time-slicing-b
spec:
  resourceClaims:
  - name: gpu
    resourceClaimName: time-slicing
  containers:
  - name: main
    image: busybox
    command: [sh, -c, "env | grep CUDA_; trap exit TERM; sleep 86400 & wait"]
    resources:
      claims:
      - name: gpu
