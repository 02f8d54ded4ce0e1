"""The list API."""
