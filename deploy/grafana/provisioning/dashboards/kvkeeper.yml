apiVersion: 1
providers:
  - name: kvkeeper
    type: file
    options: {path: /etc/grafana/dashboards}
