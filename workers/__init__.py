"""What runs outside the user's process: supervisors, workers and servers.

Nothing here is public. Programs import `coordinator`.
"""
