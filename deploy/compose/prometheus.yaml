global:
  scrape_interval: 15s
rule_files: [/etc/prometheus/alerts.yaml]
scrape_configs:
  - job_name: weft
    # A service's name has an address for each of its containers.
    dns_sd_configs:
      - {names: [router, controller, worker], type: A, port: 9464}
