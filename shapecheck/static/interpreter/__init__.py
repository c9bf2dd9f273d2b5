"""Interprets Python source on symbolic values."""
