"""Named parameters, their constraints, and the conversion of labelled inputs."""
