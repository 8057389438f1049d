"""Model folders and Hub repos: the frozen models that they name, the trained weights, and the model card."""
