"""precision_kit in Hugging Face transformers."""

from precision_kit.integrations._extras import require_extra

require_extra("transformers", "accelerate")
