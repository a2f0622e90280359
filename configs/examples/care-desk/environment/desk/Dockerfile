# For Harbor. Under orchestrate the toolkit has mcp and worldkit.
FROM python:3.12-slim
RUN python3 -c "import mcp" || python3 -m pip install mcp==2.4.1
WORKDIR /service
COPY . ./
RUN test -d worldkit || { echo "First copy the worldkit package beside this Dockerfile"; exit 1; }
RUN mkdir -p /records/desk
ENV PORT=8000 LISTEN_HOST=0.0.0.0 RECORD_DIR=/records/desk DOWNLOAD_DIR=/downloads
CMD ["python3", "serve.py"]
