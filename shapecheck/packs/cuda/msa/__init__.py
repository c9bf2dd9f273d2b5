"""MiniMax's sparse attention."""
