"""Turning prompts, given as embeddings, into new tokens. Nothing here knows of the assistant or the projector."""
