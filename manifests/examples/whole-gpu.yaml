# A pod with a GPU of its own, of at least 40 GiB.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: whole-gpu
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.nvidia.com
          selectors:
          - cel:
              expression: device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('40Gi')) >= 0
---
apiVersion: v1
kind: Pod
metadata:
  name: whole-gpu
spec:
  containers:
  - name: main
    image: busybox:1.37
    command: [sh, -c, "find /dev -type c -name 'nvidia*'; trap exit TERM; sleep inf & wait"]
    resources:
      claims: [{name: gpu}]
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: whole-gpu}
