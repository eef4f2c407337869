"""Stand-ins for what apex and bitsandbytes have deleted. Nothing changes until `install()` is called."""

from precision_kit.compat.finder import install

__all__ = ["install"]
