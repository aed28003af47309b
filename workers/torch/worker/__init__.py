"""A worker's working copy of a module, and the blocks that borrow it."""
