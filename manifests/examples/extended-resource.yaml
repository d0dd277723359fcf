# A manifest written for the device plugin, with no claim. Needs the gate DRAExtendedResource.
apiVersion: v1
kind: Pod
metadata:
  name: extended-resource
spec:
  containers:
  - name: main
    image: busybox:1.37
    command: [sh, -c, "find /dev -type c -name 'nvidia*'; trap exit TERM; sleep inf & wait"]
    resources:
      limits:
        nvidia.com/gpu: 1
