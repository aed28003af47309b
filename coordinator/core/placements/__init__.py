"""The kinds of `Placement`, one to a file. Nothing outside a file tests for its kind."""
