"""The studies behind `opuq-bench`."""
