"""What a contract is and how one call is judged. Nothing here imports torch."""
