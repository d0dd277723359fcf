# docs/install.md explains these. Names are those of NVIDIA's chart where they mean the same.

image:
  repository: gpu-dra
  tag: ""  # by default the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

driverName: gpu.nvidia.com
# On the host. With the GPU Operator's driver container it is /run/nvidia/driver.
nvidiaDriverRoot: /
logLevel: info

# The driver's config file, as a map or as text (--set-file config=FILE). A change restarts nothing.
config:
migLayout: ""
followMigLabel: false

consumableShares: disabled
allowAlphaSharing: false
mps:
  # Lets the driver create the pods of MPS daemons. The config's MPS enforcer turns this on too.
  enabled: false

deviceClasses:
  # false reuses the classes of another release, or of NVIDIA's chart.
  create: true
  extendedResourceName: nvidia.com/gpu
  # Each of these, such as 1g.10gb, gets a class that serves the resource nvidia.com/mig-1g.10gb.
  migProfiles: []

simulate:
  enabled: false
  gpus: 4xH100-80GB
  # More options of `gpu-dra sim create`.
  args: []
  # A folder on each node. The GPUs are made once: remove it to change them.
  path: /var/lib/gpu-dra-simulation

kubeletPlugin:
  kubeletPluginsDirectoryPath: /var/lib/kubelet/plugins
  kubeletRegistrarDirectoryPath: /var/lib/kubelet/plugins_registry
  # The kubelet's --root-dir does not move this one.
  kubeletDevicePluginsDirectoryPath: /var/lib/kubelet/device-plugins
  cdiRoot: /var/run/cdi

  # A node needs one of these labels set to "true". Ignored when empty, and with `simulate`.
  gpuNodeLabels:
  - nvidia.com/gpu.present
  - feature.node.kubernetes.io/pci-10de.present
  - feature.node.kubernetes.io/pci-0300_10de.present
  - feature.node.kubernetes.io/pci-0302_10de.present
  nodeSelector: {}
  # Match expressions that a node must meet as well.
  nodeRequirements: []
  # Replaces the affinity that gpuNodeLabels and nodeRequirements make.
  affinity: {}
  # Every taint: a pod with a claim cannot end on a node that the driver has left.
  tolerations:
  - operator: Exists
  priorityClassName: system-node-critical
  podAnnotations: {}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  metrics:
    # The probes use it too.
    gpuHttpEndpoint: ":8080"
    metricsPath: /metrics
  containers:
    gpus:
      env: []
      resources:
        requests:
          cpu: 50m
          memory: 128Mi

admissionPolicy:
  enabled: true

uninstallGuard:
  enabled: true
  # For the driver's pods to end. Keep it below the --timeout of `helm uninstall`.
  timeoutSeconds: 240

monitoring:
  # On the three objects below, for the selectors of Prometheus and Grafana.
  labels: {}
  podMonitor:
    enabled: false
    interval: 30s
  alerts:
    enabled: false
  dashboard:
    enabled: false
