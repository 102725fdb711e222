apiVersion: 1
providers:
  - {name: oncebox, type: file, options: {path: /etc/dashboards}}
