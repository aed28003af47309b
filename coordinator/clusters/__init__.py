"""Who starts the supervisors."""
