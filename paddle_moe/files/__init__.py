"""Reading and writing safetensors and JSON."""
