"""The messages that the processes exchange, and their encoding as frames."""
