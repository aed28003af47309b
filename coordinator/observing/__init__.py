"""Ways to see a run and its hosts. Each is imported only when it is asked for."""
