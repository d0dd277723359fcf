"""Records, CDI files and locks on the node's disk."""
