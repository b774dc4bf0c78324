"""Reading the user's own inputs."""
