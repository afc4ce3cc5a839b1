apiVersion: 1
providers:
  - name: weft
    options: {path: /etc/dashboards}
