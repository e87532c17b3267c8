"""Formats that hold conversations, or questions with their answers."""
