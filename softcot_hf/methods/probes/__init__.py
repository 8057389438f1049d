"""Linear probes on the assistant's states, and the sketch of the reply that they give."""
