# A cluster on one machine, with its dashboards. See docs/deployment.md.
name: weft

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-variables: &variables
  WEFT_ETCD: http://etcd:2379
  WEFT_CONTROLLER: http://controller:50052
  WEFT_CLUSTER_TOKEN: ${WEFT_CLUSTER_TOKEN:?put a random secret into deploy/.env}
  WEFT_METRICS_PORT: "9464"
  HF_TOKEN: ${HF_TOKEN:-}

x-role: &role
  <<: *confined
  image: ${REPOSITORY:-localhost/weft}:${TAG:-0.1.0}
  environment: *variables
  volumes: [cache:/cache]
  depends_on:
    etcd: {condition: service_healthy}
  # Open replies get 30 seconds.
  stop_grace_period: 40s

services:
  etcd:
    <<: *confined
    image: quay.io/coreos/etcd:v3.5.21
    command:
      - etcd
      - --data-dir=/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=1h
    volumes: [etcd:/data]
    healthcheck: {test: [CMD, etcdctl, endpoint, health], interval: 5s}

  controller:
    <<: *role
    command: [controller]

  router:
    <<: *role
    command: [router]
    # It asks for no API key, so only this machine may reach it.
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]

  worker:
    <<: *role
    image: ${REPOSITORY:-localhost/weft}-cpu:${TAG:-0.1.0}
    command: [worker]

  model:
    <<: *role
    command: [model, add, "${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}", --name=default, --patience=60]
    restart: "no"

  prometheus:
    <<: *confined
    image: prom/prometheus:v2.53.3
    volumes:
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.0.2
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/service.json
    ports: ["127.0.0.1:3000:3000"]
    tmpfs: [/tmp]
    volumes:
      - ./compose/datasource.yaml:/etc/grafana/provisioning/datasources/weft.yaml:ro
      - ./compose/dashboards.yaml:/etc/grafana/provisioning/dashboards/weft.yaml:ro
      - ./grafana:/etc/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  cache:
  etcd:
  prometheus:
  grafana:
