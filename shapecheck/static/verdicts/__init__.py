"""From the conditions that the interpreter collects to findings."""
