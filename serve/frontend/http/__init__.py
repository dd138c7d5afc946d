"""The HTTP adapters: probes, metrics and the OpenAI API."""
