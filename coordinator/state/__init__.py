"""What outlasts a closure: hosted objects, variables, datasets, shared and per-worker values."""
