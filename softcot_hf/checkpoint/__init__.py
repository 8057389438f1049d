"""Loading the frozen models, and saving and loading what was trained."""
