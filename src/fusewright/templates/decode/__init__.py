"""Decode attention: a few queries against a KV cache, of which the mask may leave only a small part live."""
