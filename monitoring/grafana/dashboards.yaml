apiVersion: 1
providers:
  - name: orchestrate
    type: file
    options: {path: /etc/dashboards}
