"""precision_kit in Hugging Face transformers."""

from precision_kit.integrations._extras import require_extra

require_extra("transformers", "accelerate")

from precision_kit.integrations.transformers.quantizer import Int8QuantizationConfig  # noqa: E402

__all__ = ["Int8QuantizationConfig"]
