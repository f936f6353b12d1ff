# docker compose up -d --scale gateway=3
# After a change of settings or of the checkout, scripts/rollout applies it with no failed request.
# docs/deployment.md lists the variables that this file reads.
name: bellpull

# One image for every role. The `prepare` service builds it.
x-image: &image
  image: bellpull:local
  pull_policy: never

x-bellpull: &bellpull
  <<: *image
  restart: unless-stopped
  stop_grace_period: 61m # longer than --drain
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
  # A container that is being replaced finishes its replies, however long they are.
  BELLPULL_DRAIN: ${BELLPULL_DRAIN:-3600}
  # With no value, a variable is passed on only if it is set.
  BELLPULL_LOG_LEVEL:
  OTEL_TRACES_EXPORTER: ${OTEL_TRACES_EXPORTER:-otlp}
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
  OTEL_EXPORTER_ZIPKIN_ENDPOINT: http://jaeger:9411/api/v2/spans

x-engine: &engine
  <<: *bellpull
  command: [engine]
  environment: &engine-environment
    <<: *environment
    BELLPULL_MODEL: ${BELLPULL_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0}
    BELLPULL_ALIAS:
    BELLPULL_BATCH:
    BELLPULL_BATCH_GROUPS:
    BELLPULL_CACHE_BUCKET:
    BELLPULL_CACHE_BUCKET_MIB:
    BELLPULL_CACHE_DIR:
    BELLPULL_CACHE_DIR_MIB:
    BELLPULL_CACHE_TYPE:
    BELLPULL_CPU_MOE:
    BELLPULL_CTX_SIZE:
    BELLPULL_DEVICE:
    BELLPULL_DRAFT_MAX:
    BELLPULL_IMAGE_MAX_TOKENS:
    BELLPULL_IMAGE_MIN_TOKENS:
    BELLPULL_KERNELS:
    BELLPULL_KV_TOKENS:
    BELLPULL_LAYER_SPLIT:
    BELLPULL_LORA:
    BELLPULL_MMPROJ:
    BELLPULL_MMPROJ_AUTO:
    BELLPULL_MODEL_DRAFT:
    BELLPULL_MODELS_DIR:
    BELLPULL_MODELS_MAX:
    BELLPULL_MOE_CACHE_MIB:
    BELLPULL_POOLING:
    BELLPULL_QUANTIZE:
    BELLPULL_REGROUP:
    BELLPULL_THREADS:
    BELLPULL_WINDOW_TOKENS:
    HF_TOKEN:
  volumes:
    - secrets:/secrets:ro
    - models:/models
    - ${BELLPULL_MODEL_FOLDER:-models}:/host:ro
  healthcheck:
    <<: *alive
    start_period: 60m # a download

services:
  # Makes up the password of NATS, and copies deploy/ to where every container may read it.
  prepare:
    <<: *image
    build: .
    user: root # to read a checkout that is private
    network_mode: none
    entrypoint: [python, /deploy/prepare.py, /secrets, /etc/bellpull]
    volumes:
      - ./deploy:/deploy:ro
      - secrets:/secrets
      - config:/etc/bellpull

  nats:
    image: nats:2.10.29-alpine
    command:
      - --config=/secrets/nats.conf
      - --addr=0.0.0.0
      - --port=4222
      - --http_port=8222
      # It holds nothing unless BELLPULL_CACHE_BUCKET is set.
      - --jetstream
      - --store_dir=/pages
    restart: unless-stopped
    depends_on: &prepared
      prepare:
        condition: service_completed_successfully
    volumes:
      - secrets:/secrets:ro
      - pages:/pages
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

  proxy:
    image: haproxy:2.6-alpine
    command: [-f, /etc/bellpull/haproxy.cfg]
    stop_grace_period: 40s
    restart: unless-stopped
    depends_on: *prepared
    ports:
      - ${BELLPULL_BIND:-127.0.0.1}:${BELLPULL_PORT:-8080}:8080
    volumes:
      - config:/etc/bellpull:ro
    healthcheck:
      test: [CMD, wget, -qO-, "http://proxy:8082/ping"]
      interval: 3s

  gateway:
    <<: *bellpull
    command: [gateway, --host=0.0.0.0, --port=8080, --drain-delay=2]
    # So that on the way down they outlast the gateways, which still have requests for them.
    depends_on: [allocator, engine]
    environment:
      <<: *environment
      BELLPULL_JAEGER_URL: ${BELLPULL_JAEGER_URL:-:16686}
      BELLPULL_ADMIN_KEY:
      # While the port is published on loopback alone, only these names are the server's own.
      BELLPULL_ALLOW_HOST: ${BELLPULL_ALLOW_HOST:-${BELLPULL_BIND:+*}},proxy,gateway,host.docker.internal
      BELLPULL_ALLOW_ORIGIN:
      BELLPULL_ALLOW_REMOTE_IMAGES:
      BELLPULL_API_KEY:
      BELLPULL_API_KEY_FILE:
      BELLPULL_BUDGET_MIB:
      BELLPULL_DEFAULT:
      BELLPULL_ENGINE_WAIT:
      BELLPULL_IMAGE_EDGE:
      BELLPULL_SPARE_REPLIES:
      BELLPULL_WEBUI:
    volumes:
      - secrets:/secrets:ro
      # A folder, because a mounted file would stay the old one when an editor replaces it.
      - ${BELLPULL_KEY_FOLDER:-config}:/keys:ro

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
    image: bellpull:local-gpu
    build:
      context: .
      args: { TOOLKIT: "nvidia/cuda:13.0.1-devel-ubuntu22.04" }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  # docker compose --profile split up --scale engine=0
  engine-split:
    <<: *engine
    profiles: [split]
    environment:
      <<: *engine-environment
      BELLPULL_DEVICE: ${BELLPULL_DEVICE:-cpu,remote}

  # One for each `remote`, and any more as spares.
  stage:
    <<: *engine
    profiles: [split]
    command: [stage]

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    entrypoint: [sh, -c]
    command:
      - >-
        printf %s "$${KEYS%%,*}" > /tmp/key &&
        exec prometheus --config.file=/etc/bellpull/prometheus.yml
        --storage.tsdb.path=/prometheus --web.listen-address=0.0.0.0:9090
    environment:
      # Any other key would get only its own usage.
      KEYS: ${BELLPULL_ADMIN_KEY:-${BELLPULL_API_KEY:-none}}
    restart: unless-stopped
    depends_on: *prepared
    volumes:
      - config:/etc/bellpull:ro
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
      GF_PATHS_PROVISIONING: /etc/bellpull/grafana
    restart: unless-stopped
    ports:
      - ${BELLPULL_DASHBOARD_BIND:-127.0.0.1}:3000:3000
    depends_on: *prepared
    volumes:
      - config:/etc/bellpull:ro
    healthcheck:
      test: [CMD, wget, -qO-, "http://grafana:3000/api/health"]
      interval: 3s

volumes:
  secrets:
  config:
  models:
  metrics:
  pages:
