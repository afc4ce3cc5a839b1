apiVersion: v2
name: weft
description: A distributed LLM inference cluster
type: application
version: 0.1.0
appVersion: 0.1.0
# For preStop hooks that sleep without a shell.
kubeVersion: ">=1.30.0-0"
