"""The HTTP adapters: probes, metrics, OpenAI's API and the Open Inference Protocol."""
