"""The Triton backend. Importing its modules imports Triton, so that happens on first use."""
