# Simulated GPUs on which every file in examples/ can run.
simulate:
  enabled: true
  gpus: 8xH100-80GB
  args: [--nvlink, "0-1,2-3"]

config:
  mig-configs:
    current:
    - devices: all
      mig-enabled: false
    - devices: [5]
      mig-enabled: true
      mig-devices: {1g.10gb: 2, 2g.20gb: 1, 3g.40gb: 1}
    - devices: [6, 7]
      mig-enabled: on-demand

deviceClasses:
  migProfiles: [1g.10gb]
