"""Short reconstructions of the five founding bugs. Each has `faulty()`, `repaired()` and `expected()`."""
