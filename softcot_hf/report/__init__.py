"""Result folders as tables, plots, a page and a part of the model card."""
