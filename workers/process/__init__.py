"""What a supervisor shares with the workers and servers that it starts."""
