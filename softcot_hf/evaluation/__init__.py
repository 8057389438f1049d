"""Did it help? Every method on the same questions, with the same decoding, the same budget and the same scorer."""
