# A whole B200 if the node has one free, and otherwise a 3g.40gb partition.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: first-available
spec:
  spec:
    devices:
      requests:
      - name: gpu
        firstAvailable:
        - name: whole
          deviceClassName: gpu.nvidia.com
          selectors:
          - cel:
              expression: device.attributes['gpu.nvidia.com'].productName.contains('B200')
        - name: partition
          deviceClassName: mig.nvidia.com
          selectors:
          - cel:
              expression: device.attributes['gpu.nvidia.com'].profile == '3g.40gb'
---
apiVersion: v1
kind: Pod
metadata:
  name: first-available
spec:
  containers:
  - name: main
    image: busybox:1.37
    command: [sh, -c, "find /dev -type c -name 'nvidia*'; trap exit TERM; sleep inf & wait"]
    resources:
      claims: [{name: gpu}]
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: first-available}
