"""Applies contracts to symbolic calls: those of packs, and `@contract` in the checked source."""
