"""Tokenizers, and recipes on token ids."""
