"""Memory that a server owns and its workers map: weights, and the slots that hold gradients."""
