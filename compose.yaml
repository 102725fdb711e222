# The whole stack on one machine. See docs/operations.md.
name: oncebox

x-oncebox: &oncebox
  build: .
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  environment:
    ONCEBOX_DATABASE_URL: postgresql://oncebox:${POSTGRES_PASSWORD:?Set it in .env, to letters and digits}@postgres/oncebox
    ONCEBOX_REDIS_URL: redis://redis
    ONCEBOX_METRICS_PORT: "9477"

x-process: &process
  <<: *oncebox
  restart: unless-stopped
  depends_on:
    apply: {condition: service_completed_successfully}
    redis: {condition: service_started}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9477/readyz')"]
    interval: 10s

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: oncebox
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    ports: ["127.0.0.1:5477:5432"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, oncebox]
      interval: 2s
      retries: 30

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""]  # Its messages are only hints, and need not be kept.

  migrate:
    <<: *oncebox
    command: [migrate, --drain]
    depends_on:
      postgres: {condition: service_healthy}

  apply:
    <<: *oncebox
    command: [apply, /etc/oncebox/oncebox.yaml]
    configs:
      - {source: catalog, target: /etc/oncebox/oncebox.yaml}
    depends_on:
      migrate: {condition: service_completed_successfully}

  service:
    <<: *process
    command: [serve]
    env_file:  # These are for signing in, webhooks and approval links.
      - {path: service.env, required: false}
    ports: ["127.0.0.1:8477:8477"]

  relay:
    <<: *process
    command: [relay]

  dispatcher:
    <<: *process
    command: [dispatch, --processes, "2"]
    env_file:  # Only this service gets the providers' secrets.
      - {path: providers.env, required: false}
    volumes: ["dispatcher:/var/lib/oncebox"]  # Its last commit is kept apart from the database.
    stop_grace_period: 95s  # The longest timeout and two leases, and a little.

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./deploy/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./helm/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
    volumes:
      - ./deploy/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/oncebox.yaml:ro
      - ./deploy/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/oncebox.yaml:ro
      - ./helm/files/dashboard.json:/etc/dashboards/oncebox.json:ro
    ports: ["127.0.0.1:3000:3000"]

configs:
  catalog:
    file: ${CATALOG:-service/oncebox_service/starter.yaml}

volumes:
  dispatcher:
  postgres:
  prometheus:
