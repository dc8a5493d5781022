"""Parse, clean, chunk, enrich and embed, and the one loop that runs them."""
