"""Readers of users' task files, request logs, prompts and request bodies."""
