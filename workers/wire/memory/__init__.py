"""Large buffers, and the shared memory in which they cross between processes on one host."""
