"""Symbolic integers, conditions and values, and the solver that judges them."""
