# An OpenTelemetry Collector (the contrib build) that takes Weft's traces and metrics.
receivers:
  otlp:
    protocols:
      # All addresses, as a container needs. It asks for no credentials, so keep it off public networks.
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

processors:
  memory_limiter: {check_interval: 1s, limit_percentage: 80, spike_limit_percentage: 20}
  batch: {}

exporters:
  # Logs how many spans came. To keep them, name a store such as Tempo or Jaeger here and in the pipeline:
  #   otlp: {endpoint: "tempo:4317", tls: {insecure: true}}
  debug: {}
  # Scrape this or the roles' own /metrics. Scraping both counts everything twice.
  prometheus: {endpoint: "0.0.0.0:8889"}

service:
  pipelines:
    traces: {receivers: [otlp], processors: [memory_limiter, batch], exporters: [debug]}
    metrics: {receivers: [otlp], processors: [memory_limiter, batch], exporters: [prometheus]}
