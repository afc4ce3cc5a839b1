# What `make images` builds. Workers use the repository with -cpu or -cuda after it.
image:
  repository: localhost/weft
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # names of Secrets

# Applied by a Job at every install, upgrade and rollback. An empty list leaves the cluster's models alone.
models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct  # a Hub id, or a folder under /models
    # name: smol          what requests call it; default: the model
    # revision: COMMIT    default: the commit that main names when the model is first added
    # pool: h100          needed if there are several
    # replicas: 2         default: an equal share of the pool's remaining workers
    # blockedPhrases: []
    # defaultPreset: precise  default: what the checkpoint recommends
    # randomWeights: false
# Removes models that are not in the list, also those from `weft model add`.
pruneModels: true

hub:
  endpoint: ""  # a mirror
  tokenSecret: ""  # a Secret whose key `token` opens gated and private models

# A volume of model folders, read-only at /models in every pod, like {persistentVolumeClaim: {claimName: models}}.
modelVolume: {}

auth:
  # Each gets an API key, and a prefix cache of its own. With none, the API is open.
  tenants: [default]
  # A Secret with `cluster-token` and an `api-key-TENANT` for each. Default: one that is generated once.
  existingSecret: ""

# The settings of every pool.
worker:
  replicas: 2
  # GPUs in each pod, which is also the tensor-parallel size of the pool's models. 0 runs on the CPU.
  gpus: 0
  gpuResource: nvidia.com/gpu
  # A model's replicas are spread over zones. Default: each node is one.
  zone: ""
  # Where downloads go, like {hostPath: {path: /var/cache/weft}}. User 65532 must be able to write it.
  # Default: an emptyDir, so that each new pod downloads again.
  cache: {}
  # Flags of `weft worker`: dtype, threads, kvCache, kernels, noGraphs, noSpeculation, maxSequences, maxWaiting,
  # queueTimeout, prefillChunk, stepTimeout. On the CPU, threads defaults to the CPU request.
  settings: {}
  # How long a pod that is told to go keeps serving while its successor loads. Allow for the download.
  handoverSeconds: 900
  # An upgrade first starts this many extra pods. With no GPU to spare take 0, which stops one pod at a time.
  maxSurge: 1
  # Pods that a node drain may take at once.
  maxUnavailable: 1
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    metrics: []  # as in a HorizontalPodAutoscaler; default: 70% of the CPU request, which a GPU pool can't use
    behavior: {}
  resources:
    requests: {cpu: 2, memory: 6Gi}
  runtimeClassName: ""
  # These and `resources` can be given for every component.
  env: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}  # default: pods prefer different nodes
  priorityClassName: ""

# Pools by name, each with what differs from `worker`. With none, there is one named default.
pools: {}
#  h100: {gpus: 2, replicas: 4, nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}

router:
  replicas: 2
  settings: {}  # routing, maxStreams, corsOrigins
  presets: {}  # more sampling presets, like {terse: {temperature: 0.2}}
  maxUnavailable: 1
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    metrics: []
    behavior: {}
  resources:
    requests: {cpu: 500m, memory: 512Mi}

controller:
  replicas: 2
  maxUnavailable: 1
  resources:
    requests: {cpu: 50m, memory: 64Mi}

etcd:
  # Client URLs of your own etcd. With none, the chart runs one.
  endpoints: []
  prefix: weft
  # A Secret with ca.crt, tls.crt and tls.key. The chart's own etcd gets one that is generated once.
  tlsSecret: ""
  # For your own etcd: a Secret with only ca.crt, and one with username and password.
  caSecret: ""
  userSecret: ""
  # The rest is for the chart's own.
  image: quay.io/coreos/etcd:v3.5.21
  replicas: 3  # can't change after the install
  persistence:
    enabled: true  # without it there must be one member, and its loss loses the models until the next upgrade
    size: 4Gi
    storageClass: ""  # default: the cluster's
  resources:
    requests: {cpu: 100m, memory: 128Mi}

service:
  type: ClusterIP
  httpPort: 8000
  grpcPort: 50051
  annotations: {}

# Two, since ingress controllers choose a back end's protocol by annotation. An empty host makes none.
# The limits and timeouts that ingress-nginx needs are annotated by default. Your annotations replace them by name.
ingress:
  http: {host: "", className: "", tlsSecret: "", annotations: {}}
  grpc: {host: "", className: "", tlsSecret: "", annotations: {}}

# Only the release's pods reach workers, controllers and etcd.
networkPolicy:
  enabled: true
  clients: []  # NetworkPolicy peers that may use the API; default: all
  scrapers: []  # those that may read metrics; default: all

telemetry:
  log: error,weft=info
  logFormat: json
  # Where OTLP goes. Default: the chart's Collector, if that is enabled.
  otlpEndpoint: ""
  env: []  # more OTEL_* variables, for every role
  # These two need the Prometheus Operator. Its Prometheus selects them by their labels.
  serviceMonitor: {enabled: false, interval: 15s, labels: {}}
  alerts: {enabled: false, labels: {}}
  # A ConfigMap that Grafana's sidecar finds by its label.
  dashboards:
    enabled: true
    namespace: ""  # default: the release's
    labels: {grafana_dashboard: "1"}
    annotations: {}

collector:
  enabled: false
  image: otel/opentelemetry-collector-contrib:0.128.0
  config: {}  # merged over deploy/otel-collector.yaml
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 512Mi}  # from which it works out when to refuse data
