# For Harbor.
services:
  main:
    depends_on: {office: {condition: service_healthy}}
    environment: {ATTEMPT_SERVICES: '{"office": "http://office:8000"}'}
    volumes: ["downloads:/workspace/downloads:ro"]
  office:
    build: office
    volumes: ["downloads:/downloads"]
    healthcheck:
      test: [CMD, python3, -c, "import socket; socket.create_connection(('127.0.0.1', 8000))"]
      interval: 1s
      retries: 60
volumes:
  downloads:
