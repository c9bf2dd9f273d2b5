"""Checks on live calls: the decorator, guards and the memory budget."""
