"""Readers of users' task files and request logs."""
