# For Harbor.
FROM python:3.12-slim
WORKDIR /workspace
COPY workspace/ ./
RUN mkdir output
