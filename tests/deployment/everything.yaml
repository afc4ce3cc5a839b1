# Turns on every optional part of the chart.
image: {repository: example.com/weft, tag: "7", pullSecrets: [registry]}
models:
  - {model: /models/large, name: large, pool: h100, blockedPhrases: [secret], defaultPreset: terse}
  - {model: owner/small, pool: small, revision: 0123456789abcdef0123456789abcdef01234567}
hub: {endpoint: "https://hub.example.com", tokenSecret: hub}
modelVolume: {persistentVolumeClaim: {claimName: models}}
auth: {existingSecret: own, tenants: [search, billing]}
worker:
  cache: {hostPath: {path: /var/cache/weft}}
pools:
  small:
    settings: {kvCache: 1GiB, threads: 4}
    env: [{name: WEFT_LOG, value: debug}]
  h100:
    gpus: 4
    maxSurge: 0
    runtimeClassName: nvidia
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    tolerations: [{key: reserved, operator: Exists}]
    cache: {persistentVolumeClaim: {claimName: cache}}
    autoscaling:
      enabled: true
      maxReplicas: 6
      metrics:
        - type: Pods
          pods: {metric: {name: waiting}, target: {type: AverageValue, averageValue: "4"}}
router:
  autoscaling: {enabled: true}
  maxUnavailable: 25%
  settings: {corsOrigins: "https://app.example.com,http://localhost:3000"}
  presets: {terse: {temperature: 0.2}}
etcd:
  endpoints: ["https://etcd-a:2379", "https://etcd-b:2379"]
  caSecret: etcd-authority
  userSecret: etcd-user
ingress:
  http: {host: weft.example.com, className: nginx, tlsSecret: weft-tls}
  grpc: {host: grpc.example.com, annotations: {nginx.ingress.kubernetes.io/proxy-read-timeout: "90"}}
networkPolicy:
  clients: [{namespaceSelector: {matchLabels: {team: search}}}]
  scrapers: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
telemetry:
  env: [{name: OTEL_TRACES_SAMPLER, value: always_on}]
  serviceMonitor: {enabled: true, labels: {release: prometheus}}
  alerts: {enabled: true, labels: {release: prometheus}}
collector: {enabled: true}
