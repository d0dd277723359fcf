"""What the driver says to the kubelet, and hears from it."""
