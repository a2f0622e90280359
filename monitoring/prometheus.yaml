global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [rules.yaml]

scrape_configs:
  - job_name: orchestrate
    static_configs:
      - targets: ["host.docker.internal:9464"] # one more port for each further sweep
