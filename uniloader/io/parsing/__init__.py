"""Readers of annotation files: lines, JSON, tables and pickles."""
