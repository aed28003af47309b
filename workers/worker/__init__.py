"""The process that runs closures, one at a time, in its main thread."""
