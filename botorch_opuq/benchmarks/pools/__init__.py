"""Pool-based active learning on four PDEs."""
