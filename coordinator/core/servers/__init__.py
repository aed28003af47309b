"""The servers: where each object lives, the requests that are with them, and their replicas."""
