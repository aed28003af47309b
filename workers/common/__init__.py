"""What the user's process needs as well as the workers. It imports nothing else of ours."""
