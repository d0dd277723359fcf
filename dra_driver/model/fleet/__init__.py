"""What `kubectl gpu` and `gpu-dra doctor` make of a cluster's objects."""
