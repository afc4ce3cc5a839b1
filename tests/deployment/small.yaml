# Fits a node with two cores.
models:
  - {model: HuggingFaceTB/SmolLM2-135M-Instruct, name: smol}
worker:
  settings: {kvCache: 64MiB}
  resources:
    requests: {cpu: 100m, memory: 512Mi}
router:
  resources:
    requests: {cpu: 50m, memory: 128Mi}
controller:
  resources:
    requests: {cpu: 10m}
etcd:
  resources:
    requests: {cpu: 10m}
