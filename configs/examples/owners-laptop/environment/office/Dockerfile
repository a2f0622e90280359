# For Harbor. Under orchestrate the toolkit has worldkit.
FROM python:3.12-slim
WORKDIR /service
COPY . ./
RUN test -d worldkit || { echo "First copy the worldkit package beside this Dockerfile"; exit 1; }
RUN mkdir -p /records/office
ENV PORT=8000 LISTEN_HOST=0.0.0.0 RECORD_DIR=/records/office DOWNLOAD_DIR=/downloads
CMD ["python3", "serve.py"]
