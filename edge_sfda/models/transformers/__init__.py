"""The DETR family, from Hugging Face transformers."""
