# docker compose up, then http://127.0.0.1:3000 for the dashboard.
# With a GPU: docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
name: kvkeeper

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-kvkeeper: &kvkeeper
  <<: *confined
  build: {context: ., target: cpu}
  volumes: ["sockets:/run/kvkeeper"]

# The socket volume is all that an engine shares with the server.
x-engine: &engine
  <<: *kvkeeper
  network_mode: none
  healthcheck: {disable: true}
  depends_on:
    server: {condition: service_healthy}

services:
  server:
    <<: *kvkeeper
    command: [serve]
    environment:
      KVKEEPER_LISTEN: none
      KVKEEPER_METRICS_LISTEN: 0.0.0.0:7412

  scheduler:
    <<: *engine
    command: [demo, --role, scheduler, --forever]

  worker:
    <<: *engine
    command: [demo, --role, worker]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    volumes: ["./deploy/prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kvkeeper.json
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  sockets:
