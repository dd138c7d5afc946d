# For a server on this machine:
#   prometheus --config.file=deploy/prometheus/prometheus.yml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - ../helm/warmserve/files/alerts.yaml

scrape_configs:
  - job_name: warmserve  # The alerts select this name.
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # A server with api_keys wants one of them here:
    # authorization: {credentials_file: /path/to/key}
