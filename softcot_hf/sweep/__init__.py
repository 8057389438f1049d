"""A grid of methods and settings: its cells, their figures, and their table and plots."""
