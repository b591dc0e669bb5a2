"""safetensors, JSON, and the folder whose content is replaced all at once."""
