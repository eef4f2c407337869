"""`precision-kit run` puts this folder on PYTHONPATH, so that child processes get the stand-ins too."""
