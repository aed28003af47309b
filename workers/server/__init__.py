"""The process that holds hosted objects and runs their methods, one at a time."""
