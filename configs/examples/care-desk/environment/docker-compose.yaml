# For Harbor.
services:
  main:
    depends_on: {desk: {condition: service_healthy}}
    environment: {ATTEMPT_MCP: '{"desk": "http://desk:8000/mcp"}'}
    volumes: ["downloads:/workspace/downloads:ro"]
  desk:
    build: desk
    volumes: ["downloads:/downloads"]
    healthcheck:
      test: [CMD, python3, -c, "import socket; socket.create_connection(('127.0.0.1', 8000))"]
      interval: 1s
      retries: 60
volumes:
  downloads:
