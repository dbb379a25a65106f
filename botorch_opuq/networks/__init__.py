"""Neural operators as plain torch modules, and the configurations that build them."""
