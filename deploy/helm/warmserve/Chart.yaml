apiVersion: v2
name: warmserve
description: A gRPC server for quantized LLMs and Vision Transformers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
