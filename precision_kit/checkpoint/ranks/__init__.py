"""How the ranks act together in a save or a load."""
