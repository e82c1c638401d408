"""Models and secrets in Google Cloud, and a worker's GPUs."""
