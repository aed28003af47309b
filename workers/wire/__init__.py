"""How values and messages cross from one process to another."""
