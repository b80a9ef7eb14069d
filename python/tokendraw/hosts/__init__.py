"""Adapters for frameworks that drive us. Import the one you need: each imports its framework."""
