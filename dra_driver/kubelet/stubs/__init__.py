"""Message classes generated from protos/ by `make protos`. Edit the protos, not these files."""
