"""The kubectl plugin, `kubectl gpu`."""
