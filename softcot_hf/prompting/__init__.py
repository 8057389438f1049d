"""Text to ids and back: the chat template, training examples, and what the assistant reads."""
