global:
  scrape_interval: 5s

scrape_configs:
  # Every gateway also shows every engine's metrics, so queries take `max without (instance)`.
  - job_name: bellpull
    authorization:
      credentials_file: /tmp/key
    dns_sd_configs:
      - names: [gateway]
        type: A
        port: 8080
        refresh_interval: 10s
