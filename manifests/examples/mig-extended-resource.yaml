# The same for a partition. Needs DRAExtendedResource, and 1g.10gb in the chart's deviceClasses.migProfiles.
apiVersion: v1
kind: Pod
metadata:
  name: mig-extended-resource
spec:
  containers:
  - name: main
    image: busybox:1.37
    command: [sh, -c, "find /dev -type c -name 'nvidia*'; trap exit TERM; sleep inf & wait"]
    resources:
      limits:
        nvidia.com/mig-1g.10gb: 1
