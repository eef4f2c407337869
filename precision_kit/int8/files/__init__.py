"""Int8 models on disk. docs/int8-format.md defines the formats."""
