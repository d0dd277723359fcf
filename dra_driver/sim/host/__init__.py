"""The files of the simulated host, under `host/` in the state folder."""
