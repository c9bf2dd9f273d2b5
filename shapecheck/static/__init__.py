"""The static checker. It imports neither the code that it checks, nor torch, nor any engine."""
