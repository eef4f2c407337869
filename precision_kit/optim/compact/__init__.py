"""`CompactAdamW`, which trains half weights without masters, and its stored state."""
