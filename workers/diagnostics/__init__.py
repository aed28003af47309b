"""Describing a host, in processes that the run can afford to lose."""
