"""DequantizePacked, and the block formats of GGUF files that it decodes."""
