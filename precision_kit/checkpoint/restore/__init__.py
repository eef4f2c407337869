"""Loading saved state into a live run. Each plan checks everything before it changes anything."""
