"""Models made from other models: the authors' projectors brought in, and ours exported."""
