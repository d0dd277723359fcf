# A whole on-demand GPU, cut as the claim says for as long as it lasts. Needs DRAPartitionableDevices.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig-layout
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.nvidia.com
          selectors:
          - cel:
              expression: device.attributes['gpu.nvidia.com'].migOnDemand
      config:
      - opaque:
          driver: gpu.nvidia.com
          parameters:
            apiVersion: gpu-dra/v1
            kind: MigLayout
            layouts:
            - devices: [0]  # the claim's first GPU
              mig-devices: {1g.10gb: 2, 2g.20gb: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: mig-layout
spec:
  containers:
  - name: main
    image: busybox:1.37
    command: [sh, -c, "find /dev -type c -name 'nvidia*'; trap exit TERM; sleep inf & wait"]
    resources:
      claims: [{name: gpu}]
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: mig-layout}
