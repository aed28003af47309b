"""The true module and its optimizers, on a server."""
