"""What a checkpoint holds on the disk: our own format, and those of other tools."""
