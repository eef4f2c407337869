"""All that int8 layers need from transformers and peft beyond their public interfaces."""
