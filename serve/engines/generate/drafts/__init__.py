"""Speculative decoding: guesses at a stream's next tokens, which one step checks all at once."""
