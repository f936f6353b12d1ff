# docker compose up --scale gateway=3 --scale engine=2
# Engines on one machine share its cores, so divide them with BELLPULL_THREADS.
# docs/deployment.md lists the variables that this file reads.
name: bellpull

x-bellpull: &bellpull
  build: .
  restart: unless-stopped
  stop_grace_period: 40s # longer than --drain
  depends_on:
    nats:
      condition: service_healthy
  volumes:
    - secrets:/secrets:ro
  healthcheck: &alive
    # The service makes the file anew every second.
    test: [CMD, rm, /tmp/healthy]
    interval: 3s
    retries: 3
    start_period: 30s

x-environment: &environment
  BELLPULL_NATS: nats://nats:4222
  BELLPULL_NATS_LOGIN: /secrets/login
  BELLPULL_HEALTH_FILE: /tmp/healthy
  OTEL_TRACES_EXPORTER: ${OTEL_TRACES_EXPORTER:-otlp}
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
  OTEL_EXPORTER_ZIPKIN_ENDPOINT: http://jaeger:9411/api/v2/spans

x-engine: &engine
  <<: *bellpull
  command: [engine]
  environment:
    <<: *environment
    BELLPULL_MODEL: ${BELLPULL_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0}
    # With no value, a variable is passed on only if it is set.
    BELLPULL_ALIAS:
    BELLPULL_BATCH:
    BELLPULL_BATCH_GROUPS:
    BELLPULL_CACHE_TYPE:
    BELLPULL_CPU_MOE:
    BELLPULL_CTX_SIZE:
    BELLPULL_DEVICE:
    BELLPULL_KV_TOKENS:
    BELLPULL_LAYER_SPLIT:
    BELLPULL_MOE_CACHE_MIB:
    BELLPULL_QUANTIZE:
    BELLPULL_THREADS:
    HF_TOKEN:
  volumes:
    - secrets:/secrets:ro
    - models:/models
  healthcheck:
    <<: *alive
    start_period: 60m # a download

services:
  # Makes up the password of NATS, once.
  secrets:
    build: .
    entrypoint: [python, /etc/bellpull/make_secrets.py, /secrets]
    volumes:
      - secrets:/secrets
      - ./deploy:/etc/bellpull:ro

  nats:
    image: nats:2.10.29-alpine
    command: [--config=/secrets/nats.conf, --addr=0.0.0.0, --port=4222, --http_port=8222]
    restart: unless-stopped
    depends_on:
      secrets:
        condition: service_completed_successfully
    volumes:
      - secrets:/secrets:ro
    healthcheck:
      test: [CMD, wget, -qO-, "http://nats:8222/healthz"]
      interval: 3s

  jaeger:
    image: jaegertracing/all-in-one:1.74.0
    command:
      - --memory.max-traces=20000
      - --query.http-server.host-port=0.0.0.0:16686
      - --admin.http.host-port=0.0.0.0:14269
      - --collector.zipkin.host-port=0.0.0.0:9411
    environment:
      COLLECTOR_OTLP_HTTP_HOST_PORT: 0.0.0.0:4318
    restart: unless-stopped
    ports:
      - ${BELLPULL_DASHBOARD_BIND:-127.0.0.1}:16686:16686
    healthcheck:
      test: [CMD, wget, -qO-, "http://jaeger:14269/"]
      interval: 3s

  traefik:
    image: traefik:v3.7.1
    command:
      - --global.checknewversion=false
      - --global.sendanonymoususage=false
      - --entrypoints.api.address=0.0.0.0:8080
      - --entrypoints.traefik.address=0.0.0.0:8082
      - --entrypoints.api.transport.lifecycle.gracetimeout=35s
      - --serverstransport.forwardingtimeouts.dialtimeout=1s
      - --ping=true
      - --providers.docker.endpoint=unix:///var/run/docker.sock
      - --providers.docker.exposedbydefault=false
      - --providers.docker.allowemptyservices=true
      - --providers.docker.constraints=Label(`com.docker.compose.project`,`${COMPOSE_PROJECT_NAME:-bellpull}`)
    stop_grace_period: 40s
    restart: unless-stopped
    ports:
      - ${BELLPULL_BIND:-127.0.0.1}:${BELLPULL_PORT:-8080}:8080
    volumes:
      - /var/run/docker.sock:/var/run/docker.sock:ro
    healthcheck:
      test: [CMD, wget, -qO-, "http://traefik:8082/ping"]
      interval: 3s

  gateway:
    <<: *bellpull
    command: [gateway, --host=0.0.0.0, --port=8080]
    # So that on the way down they outlast the gateways, which still have requests for them.
    depends_on: [allocator, engine]
    environment:
      <<: *environment
      BELLPULL_API_KEY:
      BELLPULL_ALLOW_ORIGIN:
      BELLPULL_ENGINE_WAIT:
    labels:
      traefik.enable: "true"
      traefik.http.routers.bellpull.entrypoints: api
      traefik.http.routers.bellpull.rule: PathPrefix(`/`)
      traefik.http.routers.bellpull.middlewares: bellpull-retry
      # A gateway that has just died takes no connection, and the next one gets the request.
      traefik.http.middlewares.bellpull-retry.retry.attempts: "4"
      traefik.http.services.bellpull.loadbalancer.server.port: "8080"

  allocator:
    <<: *bellpull
    command: [allocator]
    environment:
      <<: *environment
      BELLPULL_MAX_QUEUE:
      BELLPULL_SLOT_POLICY:

  engine: *engine

  # docker compose --profile gpu up --scale engine=0
  engine-gpu:
    <<: *engine
    profiles: [gpu]
    build:
      context: .
      args: { DEVICE: gpu }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    entrypoint: [sh, -c]
    command:
      - >-
        printf %s "$${BELLPULL_API_KEY%%,*}" > /tmp/key &&
        exec prometheus --config.file=/etc/bellpull/prometheus.yml
        --storage.tsdb.path=/prometheus --web.listen-address=0.0.0.0:9090
    environment:
      BELLPULL_API_KEY: ${BELLPULL_API_KEY:-none}
    restart: unless-stopped
    volumes:
      - ./deploy:/etc/bellpull:ro
      - metrics:/prometheus
    healthcheck:
      test: [CMD, wget, -qO-, "http://prometheus:9090/-/ready"]
      interval: 3s

  grafana:
    image: grafana/grafana:12.1.1
    profiles: [monitoring]
    environment:
      # Viewing needs no login, and there is no administrator whose default password could be tried.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/bellpull/grafana/dashboard.json
    restart: unless-stopped
    ports:
      - ${BELLPULL_DASHBOARD_BIND:-127.0.0.1}:3000:3000
    volumes:
      - ./deploy:/etc/bellpull:ro
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/bellpull.yml:ro
    healthcheck:
      test: [CMD, wget, -qO-, "http://grafana:3000/api/health"]
      interval: 3s

volumes:
  secrets:
  models:
  metrics:
