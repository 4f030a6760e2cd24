"""Get a container image and enter it, with Docker or Apptainer."""
