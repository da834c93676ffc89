"""Images: decoding, resampling and detection."""
