"""A model's own processor, which turns images and texts into its inputs."""
