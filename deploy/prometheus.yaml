global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: oncebox
    dns_sd_configs:  # Finds every replica of a scaled service.
      - {names: [service, relay, dispatcher], type: A, port: 9477}
