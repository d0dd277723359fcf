"""The commands: the only place that builds objects and joins them."""
