# Prometheus and Grafana for a sweep on this machine; see docs/monitoring.md.
name: orchestrate-monitoring

services:
  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    extra_hosts: ["host.docker.internal:host-gateway"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/orchestrate/alerts/rules.yaml:/etc/prometheus/rules.yaml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:11.6.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/orchestrate.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/orchestrate.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/orchestrate.yaml:ro
      - ../helm/orchestrate/dashboards:/etc/dashboards:ro

volumes:
  prometheus:
