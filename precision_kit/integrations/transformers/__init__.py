"""precision_kit in Hugging Face transformers."""

from precision_kit.integrations._extras import require_extra

require_extra("transformers", "accelerate")

from precision_kit.integrations.transformers.quantizer import Int8QuantizationConfig
from precision_kit.integrations.transformers.trainer import AmpTrainer, AmpTrainerMixin

__all__ = ["AmpTrainer", "AmpTrainerMixin", "Int8QuantizationConfig"]
