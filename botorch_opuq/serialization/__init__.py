"""File formats: schemas, the container and migrations."""
