"""The process that starts, watches, interrupts and kills a host's workers and servers."""
