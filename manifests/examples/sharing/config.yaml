# The driver's config for the fractions in this folder.
version: v1
mig-configs:
  current:
  - devices: all
    mig-enabled: false
    shared: true
sharing:
  enforcer: none  # or mps, or hami-core with hami-core-library
