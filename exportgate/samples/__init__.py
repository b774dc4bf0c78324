"""The built-in sample text."""
